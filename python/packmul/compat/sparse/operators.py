"""What the layers do with their weights, also as operators.

TorchScript and tracers can neither call Python nor hold a packed tensor. Saved TorchScript files
name the operators, so their names and signatures must stay.
"""

from collections.abc import Callable
from ctypes import c_float
from math import isfinite, nan
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from packmul._base.internals import is_jit_tracing, len_torch_dispatch_stack
from packmul._base.operators import define
from packmul._base.state_versions import check_version
from packmul._base.tensors import cpu_values, is_plain
from packmul._native import Error
from packmul._storage.geometry import Geometry
from packmul._storage.operators import as_arguments
from packmul._storage.signature import Signature
from packmul.blocks import from_blocks
from packmul.compat.sparse import checks
from packmul.integer import int8_codes
from packmul.sparse import sparsify
from packmul.tensor import PackedTensor

#: A packed weight as the operators take it: its storage's tensors, their layout, and its view.
Parts = tuple[list[Tensor], str, list[int]]
#: A packed weight as files hold it: a version, the format, the shape and the public bytes.
Stored = tuple[int, str, list[int], Tensor]

_VERSION = 1  # of a layer's whole pickled or scripted state
_MOST_TO_COPY = 4096  # int_repr() goes byte by byte, but starts faster than a view

#: `uint8_linear` with a weight and bias: codes, then the input's and the output's scale and zero.
Multiply = Callable[[Tensor, float, int, float | None, int], Tensor]

# The quantizer multiplies by the reciprocal, which must be finite.
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_WEIGHT = "Tensor[] weight, str layout, SymInt[] view"
_PARTS = "(Tensor[], str, int[])"

is_scripting: Callable[[], bool] = torch.jit.is_scripting  # type: ignore[attr-defined]


def pack(
    weight: Tensor, bias: Tensor | None, block_rows: int, block_columns: int
) -> tuple[Parts, Tensor, Tensor | None]:
    """The packed weight, and copies of its scales and of the bias."""
    block = checks.block("set_weight_bias", block_rows, block_columns)
    scales = checks.weight_scales("set_weight_bias", weight)
    bias = checks.bias("set_weight_bias", bias, weight.shape[0])
    return pack_codes(codes_of(weight, torch.int8), scales, block), scales, bias


def pack_codes(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Parts:
    return _parts_of(sparsify(codes, block, scale=scales.float()))


def unpack(weight: list[Tensor], layout: str, view: list[int], scales: Tensor) -> Tensor:
    codes, _ = int8_codes(tensor_of(weight, layout, view))
    if scales.ndim == 0:
        return torch._make_per_tensor_quantized_tensor(codes, scales.item(), 0)
    zero_points = torch.zeros_like(scales, dtype=torch.int64)
    return torch._make_per_channel_quantized_tensor(codes, scales.clone(), zero_points, 0)


def store(weight: list[Tensor], layout: str, view: list[int]) -> Stored:
    packed = tensor_of(weight, layout, view)
    return _VERSION, packed.format, list(packed.shape), packed.to_blocks()


def restore(version: int, format: str, shape: list[int], blocks: Tensor) -> Parts:
    check_version(version, "sparse layer", 1, _VERSION)
    return _parts_of(from_blocks(blocks, format, shape))


def codes_of(quantized: Tensor, dtype: torch.dtype) -> Tensor:
    """Plain integers, only to be read, since they may be the same memory."""
    if quantized.numel() <= _MOST_TO_COPY:
        return quantized.int_repr()
    place = quantized.storage_offset(), quantized.shape, quantized.stride()
    return torch.empty(0, dtype=dtype, device="cpu").set_(quantized.untyped_storage(), *place)


def tensor_of(weight: list[Tensor], layout: str, view: list[int]) -> PackedTensor:
    storage = Signature.parse(layout).storage(weight)
    return PackedTensor._wrap(storage, Geometry.of_numbers(view), torch.float32)


def _parts_of(weight: PackedTensor) -> Parts:
    return as_arguments(weight._storage, weight._geometry)


@torch.jit.unused
def is_tracing() -> bool:
    """Whether a graph is being recorded, which would miss a direct call of the kernels."""
    return is_compiling() or is_jit_tracing() or len_torch_dispatch_stack() > 0


def static(multiply: Multiply, x: Tensor, scale: float, zero_point: int) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype is not torch.quint8 or not x.is_cpu:
        raise Error(
            f"sparse.Linear: the input must be a torch.quint8 tensor on the CPU, not "
            f"{checks.describe(x)}. Put a QuantStub before the layer, or use sparse.dynamic.Linear."
        )
    if x.qscheme() is not torch.per_tensor_affine:
        raise Error("sparse.Linear: the input must have one scale, not one for each channel.")
    if not x.ndim:
        raise Error("sparse.Linear: the input needs at least one dimension.")
    # The kernels check the scale's value.
    if type(scale) is not float or type(zero_point) is not int or not 0 <= zero_point <= 255:
        scale, zero_point = checks.output_range("sparse.Linear", scale, zero_point)
    y = multiply(codes_of(x, torch.uint8), x.q_scale(), x.q_zero_point(), scale, zero_point)
    return torch._make_per_tensor_quantized_tensor(y, scale, zero_point)


def dynamic(multiply: Multiply, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise Error(
            f"sparse.dynamic.Linear: the input must be a float tensor, not {checks.describe(x)}."
        )
    if not x.ndim:
        raise Error("sparse.dynamic.Linear: the input needs at least one dimension.")
    if x.requires_grad or not is_plain(x):
        x = cpu_values("sparse.dynamic.Linear", "the input", x)
    if x.dtype is not torch.float32:
        return dynamic(multiply, x.float()).to(x.dtype)
    low = high = 0.0
    if x.numel():
        least, most = torch.aminmax(x)
        low, high = least.item(), most.item()
    if not isfinite(high - low):
        # A row with NaN or Inf has no codes, and must not spoil the range of the others.
        is_lost = ~x.isfinite().all(dim=-1, keepdim=True)
        return dynamic(multiply, x.masked_fill(is_lost, 0)).masked_fill_(is_lost, nan)
    low, high = min(low, 0.0), max(high, 0.0)
    step = max((high - low) / 255, _SMALLEST_SCALE) if high > low else 1.0
    scale, zero_point = c_float(step).value, round(-low / step)
    quantized = torch.quantize_per_tensor(x, scale, zero_point, torch.quint8)
    return multiply(codes_of(quantized, torch.uint8), scale, zero_point, None, 0)


def _define_product(
    name: str, arguments: str, product: Callable[..., Tensor], describe: Any = None
) -> None:
    def run(
        weight: list[Tensor], layout: str, view: list[int], bias: Tensor | None, *rest: object
    ) -> Tensor:
        def multiply(codes: Tensor, *ranges: object) -> Tensor:
            operator = torch.ops.packmul.uint8_linear.default
            y: Tensor = operator(weight, layout, view, codes, bias, *ranges, False)
            return y

        return product(multiply, *rest)

    define(f"{name}({_WEIGHT}, Tensor? bias, {arguments}) -> Tensor", run, describe)


_define_product("qlinear", "Tensor input, float scale, int zero_point", static)
_define_product(
    "qlinear_dynamic",
    "Tensor input",
    dynamic,
    lambda weight, layout, view, bias, x: x.new_empty(*x.shape[:-1], view[0]),
)
define(
    "qlinear_pack(Tensor weight, Tensor? bias, int block_rows, int block_columns)"
    f" -> ({_PARTS}, Tensor, Tensor?)",
    pack,
)
define(f"qlinear_unpack({_WEIGHT}, Tensor scales) -> Tensor", unpack)
define(f"qlinear_store({_WEIGHT}) -> (int, str, int[], Tensor)", store)
define(
    f"qlinear_restore(int version, str format, int[] shape, Tensor blocks) -> {_PARTS}",
    restore,
)
