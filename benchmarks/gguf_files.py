"""Measures reading GGUF files from the page cache, and prints the figures as Markdown.

python benchmarks/gguf_files.py
python benchmarks/gguf_files.py --formats q4_k,f32 --megabytes 1000 --threads 4
"""

import argparse
import random
import string
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import script
import torch

import packmul
from packmul.bench.table import markdown
from packmul.bench.timing import Contender, race
from packmul.checkpoints import GGUFWriter
from packmul.cli import options
from packmul.recipe.mixtures import writable_formats

TOKENS, TENSORS = 250_000, 500


def timed(
    read: Callable[[], Any], count: Callable[[Any], int], wanted: int, seconds: float
) -> float:
    """`count` must find in the result as much as was written. Freeing it is not timed."""
    results = []

    @contextmanager
    def freeing() -> Iterator[None]:
        yield
        results.clear()

    def run() -> Any:
        results.append(read())
        return results[-1]

    reference = torch.tensor(wanted)
    contender = Contender("read", run, reference, 0, freeing, lambda it: torch.tensor(count(it)))
    return race([contender], seconds)["read"].seconds


def write_vocabulary(path: Path) -> None:
    generator = random.Random(0)
    letters = string.ascii_lowercase + "▁éñж語"
    words = ["".join(generator.choices(letters, k=generator.randint(2, 12))) for _ in range(TOKENS)]
    metadata = {
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.merges": [f"{word} {words[i - 1]}" for i, word in enumerate(words)],
        "tokenizer.ggml.scores": [generator.random() for _ in words],
        "tokenizer.ggml.token_type": [1] * TOKENS,
    }
    packmul.save({f"blk.{i}.weight": torch.zeros(8) for i in range(TENSORS)}, path, metadata)


def write_tensors(path: Path, format: str, shape: tuple[int, int], megabytes: int) -> None:
    """Any bytes are valid blocks, and reading does not look at them."""
    size = int(shape[0] * shape[1] * packmul.format_info(format).bits) // 8
    blocks = torch.from_numpy(np.random.default_rng(0).integers(0, 256, size, np.uint8))
    plan = {f"blk.{i}.weight": (shape, format) for i in range(max(1, megabytes * 10**6 // size))}
    with GGUFWriter(path, plan) as writer:
        for name in plan:
            writer.write(name, blocks)


def read_all(path: Path) -> list[torch.Tensor]:
    with packmul.load(path) as tensors:
        return list(tensors.values())


def process_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure_reading(path: Path, threads: int, seconds: float) -> tuple[float, float]:
    """GB/s, and the rise of peak memory over the tensors' size. It needs a process of its own."""
    torch.set_num_threads(threads)
    with packmul.load(path) as tensors:
        count, size = len(tensors), sum(tensors.info(name).nbytes for name in tensors)
        tensors.read_rows(next(iter(tensors)), 0, 16)  # so that no import counts as memory
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = process_bytes("VmRSS")
    read_all(path)
    peak = process_bytes("VmHWM") - before
    return size / timed(lambda: read_all(path), len, count, seconds) / 1e9, peak / size


def rows(path: Path, arguments: argparse.Namespace) -> Iterator[list[str]]:
    for format in options.choose_formats(
        arguments.formats or writable_formats(), arguments.shape[1]
    ):
        write_tensors(path, format, arguments.shape, arguments.megabytes)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            job = process.submit(measure_reading, path, arguments.threads, arguments.seconds)
            speed, memory = job.result()
        yield [format, f"{speed:.1f}", f"{memory:.2f}"]


def measure(arguments: argparse.Namespace) -> None:
    script.start(arguments)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        write_vocabulary(path := Path(folder, "model.gguf"))
        opening = timed(lambda: packmul.load(path), len, TENSORS, arguments.seconds)
        converting = timed(
            lambda: packmul.load(path).metadata,
            lambda metadata: len(metadata["tokenizer.ggml.merges"]),
            TOKENS,
            arguments.seconds,
        )
        print(
            f"\nA header with {TOKENS:,} tokens and as many merges opens in {opening:.3f} s, "
            f"or in {converting:.2f} s with `metadata` as Python lists.\n"
        )
        for line in markdown(["format", "GB/s", "peak memory over size"], rows(path, arguments)):
            print(line, flush=True)


if __name__ == "__main__":
    parser = script.parser(__doc__)
    parser.add_argument("--formats", nargs="+", help="such as q4_k,q8_0 (default: all)")
    parser.add_argument("--shape", type=options.shape, default="4096x4096", metavar="NxK")
    parser.add_argument("--megabytes", type=options.count, default=400, help="of each file")
    parser.add_argument("--folder", help="for the files (default: the temporary one)")
    script.add_timing(parser, seconds=0.5)
    sys.exit(script.run(parser, None, measure))
