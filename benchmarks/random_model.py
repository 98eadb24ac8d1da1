"""Writes a GGUF with a well-known model's shape and random weights, to time with `packmul bench`.

python benchmarks/random_model.py llama-1b llama.gguf
python benchmarks/random_model.py qwen3-30b-a3b qwen.gguf --layers 8
"""

import argparse
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import script
import torch
from torch import Tensor

import packmul
from packmul.bench.weights import gaussian, pack_like
from packmul.checkpoints import GGUFWriter
from packmul.cli import options
from packmul.recipe import rules
from packmul.recipe.mixtures import Mixture, check_convertible
from packmul.recipe.places import Matrix, find_places

_POOL_SHAPE = 1024, 1024
_DEVIATION = 0.02


@dataclasses.dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0
    experts_used: int = 0
    is_tied: bool = False


SHAPES = {
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, is_tied=True),
    "llama-3b": Shape("llama", 28, 3072, 8192, 24, 8, 128, 128256, is_tied=True),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, is_tied=True),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, 128, 8),
}


def write(shape: Shape, path: Path, format: str = "q4_k_m") -> None:
    check_convertible(format)
    mixture = Mixture.named(format)
    sizes = {f"{name}.weight": size for name, size in _tensors(shape)}
    plan = {name: (size, "f32") for name, size in sizes.items()}
    matrices = [Matrix((name,), size) for name, size in sizes.items() if len(size) > 1]
    for matrix, place in find_places(matrices).items():
        chosen = rules.choose(mixture, matrix, place).format or "f32"
        plan[matrix.names[0]] = matrix.shape, rules.fitting_format(chosen, matrix.shape[-1])
    generator = torch.Generator().manual_seed(0)
    with GGUFWriter(path, plan, _metadata(shape, mixture)) as writer:
        for name, (size, stored) in plan.items():
            pool = _pool(stored, _deviation(name, shape))
            count = math.prod(size) // packmul.format_info(stored).block_values
            drawn = pool.index_select(0, torch.randint(len(pool), (count,), generator=generator))
            writer.write(name, drawn if len(size) > 1 else torch.ones(size))


def _deviation(name: str, shape: Shape) -> float:
    """A token must outweigh the average of its context, or all go to the same few experts."""
    if name == "token_embd.weight" and not shape.is_tied:
        return 1
    return _DEVIATION / math.sqrt(2 * shape.layers) if "attn_output" in name else _DEVIATION


@functools.cache
def _pool(format: str, deviation: float) -> Tensor:
    """Blocks to draw from, since quantizing billions of values would take minutes.

    Whole rows would repeat, and then so would the logits.
    """
    blocks = pack_like(gaussian(*_POOL_SHAPE) * deviation, format).to_blocks()
    return blocks.view(-1, packmul.format_info(format).block_bytes)


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width = shape.width
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    layer = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*stack, shape.mlp_width, width),
        f"ffn_up{suffix}": (*stack, shape.mlp_width, width),
        f"ffn_down{suffix}": (*stack, width, shape.mlp_width),
    }
    if shape.architecture.startswith("qwen3"):
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_size,))
    if shape.experts:
        layer["ffn_gate_inp"] = shape.experts, width
    yield "token_embd", (shape.vocabulary, width)
    for index in range(shape.layers):
        yield from ((f"blk.{index}.{name}", size) for name, size in layer.items())
    yield "output_norm", (width,)
    if not shape.is_tied:
        yield "output", (shape.vocabulary, width)


def _metadata(shape: Shape, mixture: Mixture) -> dict[str, Any]:
    keys = {
        "vocab_size": shape.vocabulary,
        "context_length": 32768,
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "block_count": shape.layers,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    }
    if shape.experts:
        keys |= {
            "expert_count": shape.experts,
            "expert_used_count": shape.experts_used,
            "expert_feed_forward_length": shape.mlp_width,
        }
    return {
        "general.architecture": shape.architecture,
        "general.file_type": mixture.file_type,
        "tokenizer.ggml.model": "none",
        **{f"{shape.architecture}.{key}": value for key, value in keys.items()},
    }


def _run(arguments: argparse.Namespace) -> None:
    shape = SHAPES[arguments.shape]
    shape = dataclasses.replace(shape, layers=arguments.layers or shape.layers)
    write(shape, arguments.output, arguments.format)


def main(argv: Sequence[str] | None = None) -> int:
    parser = script.parser(__doc__)
    add = parser.add_argument
    add("shape", choices=SHAPES)
    add("output", type=Path, help="the GGUF to write")
    add("--layers", type=options.count, metavar="N", help="default: as many as the model has")
    add("--format", default="q4_k_m", help="a format or a mixture (default: %(default)s)")
    return script.run(parser, argv, _run)


if __name__ == "__main__":
    sys.exit(main())
