"""Measures reading GGUF files from the page cache, and prints the figures as Markdown.

python benchmarks/gguf_files.py
python benchmarks/gguf_files.py --formats q4_k,f32 --megabytes 1000 --threads 4
"""

import argparse
import random
import string
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import packmul
from packmul.checkpoints import GGUFWriter
from packmul.cli.bench import choose_formats, parse_shape, parse_threads

TOKENS = 250_000
REPEATS = 5


def best_seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        result = call()  # noqa: F841 (freeing it is not part of the time)
        return time.perf_counter() - start

    return min(once() for _ in range(REPEATS))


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
    packmul.save({f"blk.{i}.weight": torch.zeros(8) for i in range(500)}, path, metadata)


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


def measure_reading(path: Path, threads: int) -> tuple[float, float]:
    """GB/s, and the rise of peak memory over the tensors' size. It needs a process of its own."""
    torch.set_num_threads(threads)
    with packmul.load(path) as tensors:
        size = sum(tensors.info(name).nbytes for name in tensors)
        tensors.read_rows(next(iter(tensors)), 0, 16)  # so that no import counts as memory
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = process_bytes("VmRSS")
    read_all(path)
    peak = process_bytes("VmHWM") - before
    return size / best_seconds(lambda: read_all(path)) / 1e9, peak / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", help="such as q4_k,q8_0 (default: all)")
    parser.add_argument("--shape", type=parse_shape, default="4096x4096", metavar="NxK")
    parser.add_argument("--megabytes", type=int, default=400, help="of each file")
    parser.add_argument("--threads", type=parse_threads, default=torch.get_num_threads())
    parser.add_argument("--folder", help="for the files (default: the temporary one)")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path = Path(folder, "model.gguf")
        write_vocabulary(path)
        opening = best_seconds(lambda: packmul.load(path))
        converting = best_seconds(lambda: packmul.load(path).metadata)
        print(f"A header with {TOKENS:,} tokens, merges, scores and types (target 0.2 s):")
        print(f"{opening:.3f} s to open, {converting:.3f} s with `metadata` as Python lists.\n")
        print("| Format | GB/s (target 2) | Peak memory / size (target 1.1 + one tensor) |")
        print("|---|---|---|")
        for format in choose_formats(arguments.formats, arguments.shape[1]):
            write_tensors(path, format, arguments.shape, arguments.megabytes)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                speed, memory = process.submit(measure_reading, path, arguments.threads).result()
            print(f"| {format} | {speed:.1f} | {memory:.3f} |", flush=True)


if __name__ == "__main__":
    main()
