"""Reads what pruning and `torch.ao.quantization.prepare` leave on a float layer."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from packmul._base.tensors import cpu_values
from packmul._native import Error
from packmul.compat.sparse import checks

_SQUASH = 'sparsifier.squash_mask(params_to_keep=("sparse_block_shape",))'
_PREPARE = "torch.ao.quantization.prepare(model, inplace=True)"


def checked(module: nn.Module, kind: type[nn.Linear]) -> nn.Linear:
    if isinstance(module, kind) and is_parametrized(module):
        raise Error(f"from_float: the layer still has a mask or parametrization. Call {_SQUASH}.")
    # A subclass may compute more than its weight says, as LinearReLU does.
    if not isinstance(module, kind) or type(module) is not kind:
        raise Error(f"from_float: the layer must be a {kind.__name__}, not {type(module)}.")
    return module


def block_shape(module: nn.Linear, default: tuple[int, int] | None = None) -> tuple[int, int]:
    shape = (getattr(module, "sparse_params", None) or {}).get("sparse_block_shape", default)
    if shape is None:
        raise Error(
            f"from_float: the layer has no block shape. After pruning, call {_SQUASH}, or set "
            'layer.sparse_params = {"sparse_block_shape": (1, 4)}.'
        )
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise Error(f"from_float: sparse_block_shape is a pair such as (1, 4), not {shape!r}.")
    return checks.block("from_float", *shape)


def ambient_block_shape() -> tuple[int, int]:
    """What PyTorch's dynamic layer would use: that of a `with LinearBlockSparsePattern(...)`."""
    utilities = sys.modules.get("torch.ao.nn.sparse.quantized.utils")
    return (1, 4) if utilities is None else utilities.LinearBlockSparsePattern.block_size()


def weight_observer(module: nn.Linear, has_default: bool = False) -> Any:
    factory = getattr(getattr(module, "qconfig", None), "weight", None)
    if factory is None and has_default and hasattr(module, "qconfig"):
        from torch.ao.quantization.observer import default_weight_observer as factory
    if factory is None:
        raise Error(
            "from_float: the layer has no qconfig with a weight observer. Set model.qconfig, for "
            f"example to torch.ao.quantization.default_qconfig, and call {_PREPARE}."
        )
    observer = factory()
    if observer.dtype != torch.qint8:
        raise Error(f"from_float: the qconfig must give torch.qint8 weights, not {observer.dtype}.")
    return observer


def output_range(module: nn.Linear) -> tuple[float, int]:
    observer = getattr(module, "activation_post_process", None)
    if observer is None:
        raise Error(
            f"from_float: the layer has no observer of its output. Call {_PREPARE}, run "
            "calibration data through the model, and then convert it."
        )
    if getattr(observer, "is_dynamic", False):
        raise Error("from_float: the qconfig is a dynamic one. Convert to sparse.dynamic.Linear.")
    if observer.dtype != torch.quint8:
        raise Error(
            f"from_float: the qconfig must give torch.quint8 outputs, not {observer.dtype}."
        )
    return checks.output_range("from_float", *observer.calculate_qparams())


def quantized_weight(module: nn.Linear, observer: Any) -> Tensor:
    weight = cpu_values("from_float", "the weight", module.weight).float()
    if not weight.isfinite().all():
        raise Error("from_float: the weight holds NaN or Inf.")
    observer(weight)
    scales, zero_points = observer.calculate_qparams()
    if zero_points.any():
        raise Error(
            "from_float: the weight's zero points must be 0. Use a qconfig whose weight observer "
            "is symmetric."
        )
    # A FakeQuantize wraps the observer that knows the range of the codes.
    inner = getattr(observer, "activation_post_process", observer)
    least, most = inner.quant_min, inner.quant_max
    if observer.qscheme in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        scale = float(scales)
        codes = torch.quantize_per_tensor(weight, scale, 0, torch.qint8).int_repr()
        return torch._make_per_tensor_quantized_tensor(codes.clamp_(least, most), scale, 0)
    if observer.ch_axis != 0:
        raise Error("from_float: the weight needs one scale, or one for each row (ch_axis=0).")
    ranges = scales.double(), zero_points.long(), 0
    codes = torch.quantize_per_channel(weight, *ranges, torch.qint8).int_repr()
    return torch._make_per_channel_quantized_tensor(codes.clamp_(least, most), *ranges)
