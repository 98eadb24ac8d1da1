"""torchao's AWQ in int4 with groups of 128, as a peer for grouped_quality.py.

AWQConfig takes neither GPT-2's Conv1D, nor short groups, nor integer zero points, so this drives
its observer directly.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torchao.core.config import AOBaseConfig
from torchao.prototype.awq import core as awq
from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_
from torchao.quantization import quant_primitives as primitives
from torchao.quantization.transform_module import register_quantize_module_handler

GROUP = 128


@dataclass
class FloatZeros(AOBaseConfig):
    """Int4WeightOnlyConfig's values, kept as floats: the search is slow on its float32 kernel."""

    hqq: bool


@register_quantize_module_handler(FloatZeros)
def _round_with_float_zeros(layer: nn.Module, config: FloatZeros) -> nn.Module:
    block, codes = [1, GROUP], (torch.int32, 0, 15)
    if config.hqq:
        chosen, *grid, _ = primitives._choose_qparams_and_quantize_affine_hqq(
            layer.weight, group_size=GROUP, compute_dtype=torch.float32, device="cpu"
        )
    else:
        grid = primitives._choose_qparams_affine_tinygemm(
            layer.weight, MappingType.ASYMMETRIC, block, *codes, 1e-6, None, torch.float32
        )
        chosen = primitives._quantize_affine_tinygemm(layer.weight, block, *grid, *codes)
    values = primitives._dequantize_affine_tinygemm(chosen.int(), block, *grid, *codes)
    layer.weight = nn.Parameter(values, requires_grad=False)
    return layer


@dataclass
class Peer:
    label: str
    config: AOBaseConfig
    group_bytes: float
    """The least that a 16-bit scale and this kind of zero point take."""
    search_rows: int | None = None


_INTEGER_ZEROS = IntxWeightOnlyConfig(torch.int4, PerGroup(GROUP), MappingType.ASYMMETRIC)
PEERS = {
    "integer": Peer("integer zero points", _INTEGER_ZEROS, 2.5),
    "float": Peer("float zero points", FloatZeros(hqq=False), 4),
    # Each trial takes 20 iterations, so it searches on as many rows as packmul does.
    "hqq": Peer("float zero points by HQQ", FloatZeros(hqq=True), 4, search_rows=256),
}


@torch.no_grad()
def round_in_place(
    model: nn.Module, layers: Collection[nn.Module], batches: Sequence[Tensor], peer: Peer
) -> float:
    """Gives the layers their rounded values as floats. Returns the bytes that they stand for."""
    size = 0.0
    for layer, inputs in _inputs_of(model, layers, batches).items():
        # GPT-2's Conv1D holds its weight transposed.
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        weight.copy_(rounded(weight, torch.cat(inputs), peer))
        rows, length = weight.shape
        size += rows * (length / 2 + -(-length // GROUP) * peer.group_bytes) + 2 * length
    return size


def rounded(weight: Tensor, inputs: Tensor, peer: Peer) -> Tensor:
    """What AWQConfig's two steps make of a weight, for rows of any length."""
    length = weight.shape[1]
    # torchao needs whole groups. Repeating a short one leaves its range as it is.
    last = torch.arange(length - length % GROUP, length).repeat(GROUP)[: -length % GROUP]
    columns = torch.cat([torch.arange(length), last])
    whole = weight[:, columns].contiguous()
    # Any rows with the inputs' XᵀX give the same losses, and K of them are far less work.
    factor = torch.linalg.qr(inputs, mode="r").R
    sample = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
    observer = awq.AWQObserver(whole[sample[: peer.search_rows]], None, peer.config)
    observer(pad(factor, (0, len(last))), None)
    sizes = awq.get_act_scale(inputs)[columns]
    # It would also compute the float output anew for each trial.
    remembering = SimpleNamespace(linear=lru_cache(maxsize=2)(linear))
    with mock.patch.multiple(awq, get_act_scale=lambda _: sizes, F=remembering):
        scale = observer.calculate_qparams()
    layer = nn.Linear(len(columns), len(weight), bias=False)
    layer.weight.data = whole * scale
    quantize_(layer, peer.config)
    return linear(torch.diag(1 / scale)[:length], layer.weight).T


def _inputs_of(
    model: nn.Module, layers: Collection[nn.Module], batches: Sequence[Tensor]
) -> dict[nn.Module, list[Tensor]]:
    seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}
    hooks = [
        layer.register_forward_pre_hook(lambda it, args: seen[it].append(args[0].flatten(0, -2)))
        for layer in layers
    ]
    for batch in batches:
        model(batch)
    for hook in hooks:
        hook.remove()
    return seen
