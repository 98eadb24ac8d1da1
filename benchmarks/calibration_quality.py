"""Compares the calibration methods with llama-quantize and an importance matrix.

python benchmarks/calibration_quality.py --llama-quantize /path/to/llama-quantize
python benchmarks/calibration_quality.py HuggingFaceTB/SmolLM2-360M --methods gptq,awq --bits 5
"""

import argparse
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import llama_cpp
import torch
from convert_quality import score
from held_out import WINDOW, compared, exact_log_probabilities, losses

import packmul
from packmul.bench.samples import split_text
from packmul.calibration import load_importance, save_importance


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    exact, result, matrix, blocks_only = (
        folder / f"{name}.gguf" for name in ("f16", "result", "matrix", "blocks")
    )
    seen, held_out = split_text()
    (text := folder / "calibration.txt").write_text(seen, encoding="utf-8")
    packmul.convert(arguments.model, exact, "f16", progress=False)
    vocabulary = llama_cpp.Llama(str(exact), vocab_only=True, verbose=False)
    tokens = vocabulary.tokenize(held_out.encode(), add_bos=False)[: arguments.tokens]
    windows = torch.tensor(tokens).unfold(0, WINDOW, WINDOW)
    load = partial(packmul.from_pretrained, progress=False)
    reference = list(exact_log_probabilities(load(exact), windows))
    perplexity = torch.cat(list(map(losses, reference, windows))).mean().exp()
    print(f"{arguments.model}, {windows.numel()} tokens. Perplexity in f16: {perplexity:.2f}\n")
    print("| Format | Method | MB | Perplexity | KL | KL in llama.cpp | Seconds |")
    print("|---|---" + "|--:" * 5 + "|")

    def row(format: str, method: str, make: partial[object]) -> None:
        start = time.perf_counter()
        make()
        seconds = time.perf_counter() - start
        predictions = exact_log_probabilities(load(result), windows)
        token_losses, divergences = compared(predictions, reference, windows)
        found, kl = token_losses.mean().exp(), divergences.mean()
        _, their_kl = score(result, windows, reference, arguments.threads)
        figures = f"{result.stat().st_size / 1e6:.1f} | {found:.2f} | {kl:.4f} | {their_kl:.4f}"
        print(f"| {format} | {method} | {figures} | {seconds:.0f} |", flush=True)

    convert = partial(packmul.convert, exact, result, progress=False)
    calibrate = partial(convert, calibration=text, calibration_tokens=arguments.calibration_tokens)
    methods = arguments.methods.split(",")
    for format in filter(None, arguments.formats.split(",")):
        for method in methods:
            make = partial(calibrate, format, method=method, save_imatrix=matrix)
            row(f"`{format}`", f"`{method}`", make)
        # llama-imatrix leaves the output head out, and it matters, so the peer runs both ways.
        blocks = {name: it for name, it in load_importance(matrix).items() if "blk." in name}
        save_importance(blocks, blocks_only)
        for label, file in (("blocks", blocks_only), ("blocks and head", matrix)):
            command = [arguments.llama_quantize, "--imatrix", file, exact, result, format.upper()]
            command.append(str(arguments.threads))
            make = partial(subprocess.run, command, check=True, capture_output=True)
            row(f"`{format}`", f"llama-quantize, matrix for {label}", make)
    for bits in arguments.bits:
        make = partial(calibrate, bits=bits, method=methods[-1])
        row(f"`--bits {bits:g}`", f"`{methods[-1]}`", make)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--formats", default="q4_k,q3_k")
    parser.add_argument("--methods", default="importance,smoothquant,awq,awq+gptq,gptq")
    parser.add_argument("--bits", type=float, nargs="*", default=[], help="with the last method")
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=4096, help="each takes 200 kB of memory")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--llama-quantize", default="llama-quantize", metavar="PATH")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
