"""Compares int4 in groups of 128, plain and calibrated, with torchao's AWQ.

python benchmarks/grouped_quality.py
python benchmarks/grouped_quality.py HuggingFaceTB/SmolLM2-135M-Instruct --peers "" --bits 3.5
"""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torchao_awq
from held_out import WINDOW, compared, exact_log_probabilities, losses
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import packmul
from packmul.bench.samples import split_text


def is_linear(_: str, layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | Conv1D)


def pack_embedding(model: Any) -> int:
    """Alike for every method, since torchao leaves it out. Returns the whole model's bytes."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    report = packmul.quantize_model(
        model, "q8_0", pure=True, filter=lambda _, it: it in ends, progress=False
    )
    return report.bytes_after


def contenders(
    original: Any, batches: list[Tensor], arguments: argparse.Namespace
) -> Iterator[tuple[str, str, nn.Module, float]]:
    """Each one's format, method, model and bytes."""
    for method in filter(None, arguments.methods.split(",")):
        model = copy.deepcopy(original)
        options = {} if method == "plain" else {"calibration": batches, "method": method}
        packmul.quantize_model(
            model.base_model, "int4", pure=True, filter=is_linear, progress=False, **options
        )
        yield "`int4`", f"`{method}`" if options else method, model, pack_embedding(model)
    for kind in filter(None, arguments.peers.split(",")):
        model, peer = copy.deepcopy(original), torchao_awq.PEERS[kind]
        layers = [it for name, it in model.base_model.named_modules() if is_linear(name, it)]
        size = torchao_awq.round_in_place(model.base_model, layers, batches, peer)
        size += pack_embedding(model) - sum(layer.weight.nbytes for layer in layers)
        yield "`int4`", f"torchao's AWQ, {peer.label}", model, size
    for bits in arguments.bits:
        model = copy.deepcopy(original)
        report = packmul.quantize_model(
            model, bits=bits, calibration=batches, method="gptq", progress=False
        )
        yield f"`bits={bits:g}`", "`gptq`", model, report.bytes_after


def compare(arguments: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    original = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    original.config.use_cache = False
    seen, held_out = (
        torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        for text in split_text()
    )
    batches = list(seen[None, : arguments.calibration_tokens].split(WINDOW, dim=1))
    windows = held_out[: arguments.tokens].unfold(0, WINDOW, WINDOW)
    reference = list(exact_log_probabilities(original, windows))
    perplexity = torch.cat(list(map(losses, reference, windows))).mean().exp()
    print(f"{arguments.model}, {windows.numel()} tokens. Perplexity in float: {perplexity:.2f}\n")
    print("| Format | Method | MB | Perplexity | KL | Perplexity against the first row |")
    print("|---|---" + "|--:" * 4 + "|")
    first = None
    for format, method, model, size in contenders(original, batches, arguments):
        found, divergences = compared(exact_log_probabilities(model, windows), reference, windows)
        first = found if first is None else first
        change = found - first
        figures = f"{size / 1e6:.1f} | {found.mean().exp():.2f} | {divergences.mean():.4f}"
        margin = f"{change.mean().expm1():+.1%} ± {change.std() / len(change) ** 0.5:.1%}"
        print(f"| {format} | {method} | {figures} | {margin} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--methods", default="awq,plain,gptq")
    parser.add_argument(
        "--peers", default=",".join(torchao_awq.PEERS), help="torchao's kinds of zero point"
    )
    parser.add_argument("--bits", type=float, nargs="*", default=[], help="with gptq")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=2048, help="each takes 200 kB of memory")
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
