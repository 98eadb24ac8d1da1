"""A linear layer's three products on quantized operands, as one step of autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from packmul._base.internals import forward_ad_level, version_of
from packmul._base.tensors import DTYPES
from packmul._native import Error
from packmul.operands import Operand, multiply, quantize_operand
from packmul.operands.operand import Matrix
from packmul.training.recipe import ROLES, Recipe


class WeightCopies(NamedTuple):
    """For the output, and for the input's gradient."""

    forward: Operand | None = None
    backward: Operand | None = None


def draw_seeds(recipe: Recipe, weight: Tensor) -> Tensor | None:
    """One for each operand. Checkpointing rewinds this generator, and a CUDA graph advances it."""
    device = weight.device if weight.is_cuda else "cpu"
    return torch.randint(2**62, (len(ROLES),), device=device) if recipe.stochastic else None


class Quantizer(NamedTuple):
    """How one call of a layer quantizes its operands."""

    recipe: Recipe
    #: From `draw_seeds`. Without them all rounding is to nearest.
    seeds: Tensor | None = None
    #: Whether the weight is [in, out].
    transposed: bool = False

    def copies(
        self, values: Tensor, role: str, along_rows: bool, along_columns: bool
    ) -> tuple[Operand | None, Operand | None]:
        if (format := getattr(self.recipe, role)) is None:
            return None, None
        seeds = self.seeds if self.recipe.is_stochastic(role) else None
        return quantize_operand(
            values,
            format,
            along_rows=along_rows,
            along_columns=along_columns,
            scale_rule=self.recipe.scale_rule,
            seed=None if seeds is None else seeds[ROLES.index(role)],
        )

    def weight_copies(self, weight: Tensor, forward: bool, backward: bool) -> WeightCopies:
        if self.transposed:
            for_backward, for_forward = self.copies(weight, "weight", backward, forward)
            return WeightCopies(for_forward, for_backward)
        return WeightCopies(*self.copies(weight, "weight", forward, backward))

    def supplied_copy(self, weight: Any, forward: bool) -> Matrix:
        copy: Operand | None = type(weight).quantized_copy(weight, forward != self.transposed)
        if copy is None:
            copy = self.weight_copies(weight, forward, not forward)[0 if forward else 1]
        return _either(copy, weight)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantizer: Quantizer,
    reused: WeightCopies | None = None,
) -> Tensor:
    """`F.linear` under a recipe.

    A weight with a method `quantized_copy(along_rows)` is asked for each copy when it is needed.
    That is of the matrix as stored: True and then False, or for a transposed one the reverse.
    `reused` has both copies of any other weight, if they were made earlier.
    """
    _check_call(x, weight, bias, quantizer.transposed)
    rows = x if x.ndim == 2 else x.unsqueeze(0).flatten(0, -2)
    device = x.device.type
    # Older compilers cannot trace is_autocast_available.
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if is_cast else x.dtype
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        y: Tensor = _Products.apply(rows, weight, bias, *quantizer, dtype, reused)
    else:
        y, _, _ = _output(rows, weight, bias, quantizer, dtype, reused, False, False)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])


def _check_call(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> None:
    if hasattr(type(weight), "device_mesh"):
        raise Error(
            "A prepared layer cannot be tensor parallel: its weight is a DTensor. Under FSDP2, "
            "call the module that was given to fully_shard."
        )
    if x.is_nested or x.layout != torch.strided:
        raise Error("A quantized layer takes no nested or sparse input.")
    if x.dtype not in DTYPES:
        raise Error(f"A quantized layer takes float32, bfloat16 or float16, not {x.dtype}.")
    inputs = weight.shape[0 if transposed else 1]
    if x.ndim == 0 or x.shape[-1] != inputs:
        raise Error(f"The layer has {inputs} inputs, but its input has the shape {list(x.shape)}.")
    # The operators would take the tangents for zero.
    if forward_ad_level() >= 0 and any(
        it is not None and forward_ad.unpack_dual(it).tangent is not None
        for it in (x, weight, bias)
    ):
        raise Error("A quantized layer has no forward-mode derivative.")


def _either(copy: Operand | None, values: Tensor) -> Matrix:
    return values if copy is None else copy


def _supplies_copies(weight: Tensor) -> bool:
    return hasattr(type(weight), "quantized_copy")


def _version(weight: Tensor | None) -> int | None:
    """Autograd watches only what it saves, and a supplier must reach the backward pass itself."""
    if weight is None or torch.compiler.is_compiling() or weight.is_inference():
        return None
    return version_of(weight)


def _has_changed(weight: Tensor, version: int | None) -> bool:
    return version is not None and _version(weight) not in (None, version)


def _output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantizer: Quantizer,
    dtype: torch.dtype,
    reused: WeightCopies | None,
    for_input_gradient: bool,
    for_weight_gradient: bool,
) -> tuple[Tensor, Matrix | None, Matrix | None]:
    """The output, then what the gradients will need of the input and of the weight."""
    kept_weight = None
    if _supplies_copies(weight):
        factor = quantizer.supplied_copy(weight, forward=True)
    else:
        if reused is None:
            reused = quantizer.weight_copies(weight, forward=True, backward=for_input_gradient)
        factor = _either(reused.forward, weight)
        if for_input_gradient:
            kept_weight = _either(reused.backward, weight)
    rows, columns = quantizer.copies(x, "activation", True, for_weight_gradient)
    transpose = not quantizer.transposed
    y = multiply(_either(rows, x), factor, transpose_b=transpose, bias=bias, dtype=dtype)
    return y, _either(columns, x) if for_weight_gradient else None, kept_weight


def _split(matrix: Matrix | None) -> tuple[tuple[Tensor | None, ...], Any]:
    """Three tensors for autograd to save, and the rest."""
    if not isinstance(matrix, Operand):
        return (matrix, None, None), None
    tensors = matrix.codes, matrix.scales, matrix.tensor_scale
    return tensors, (matrix.element, matrix.shape, matrix.block)


def _join(tensors: tuple[Tensor, ...], layout: Any) -> Matrix:
    return tensors[0] if layout is None else Operand(tensors[0], tensors[1], tensors[2], *layout)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        recipe: Recipe,
        seeds: Tensor | None,
        transposed: bool,
        dtype: torch.dtype,
        reused: WeightCopies | None,
    ) -> Tensor:
        quantizer = Quantizer(recipe, seeds, transposed)
        y, kept_input, kept_weight = _output(
            x, weight, bias, quantizer, dtype, reused, *ctx.needs_input_grad[:2]
        )
        of_input, ctx.input_layout = _split(kept_input)
        of_weight, ctx.weight_layout = _split(kept_weight)
        ctx.save_for_backward(*of_input, *of_weight, seeds)
        ctx.supplier = weight if _supplies_copies(weight) else None
        ctx.supplier_version = _version(ctx.supplier)
        ctx.recipe, ctx.transposed = recipe, transposed
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error("A quantized layer has no second derivative: create_graph must be False.")
        saved, transposed = ctx.saved_tensors, ctx.transposed
        quantizer = Quantizer(ctx.recipe, saved[6], transposed)
        for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        rows, columns = quantizer.copies(gradient, "gradient", for_input, for_weight)
        of_input = of_weight = of_bias = None
        if for_input:
            if ctx.supplier is None:
                weight = _join(saved[3:6], ctx.weight_layout)
            elif _has_changed(ctx.supplier, ctx.supplier_version):
                raise Error(
                    "The weight was changed in place between its forward and backward pass."
                )
            else:
                weight = quantizer.supplied_copy(ctx.supplier, forward=False)
            factor = _either(rows, gradient)
            of_input = multiply(factor, weight, transpose_b=transposed, dtype=ctx.dtypes[0])
        if for_weight:
            factor, x = _either(columns, gradient), _join(saved[:3], ctx.input_layout)
            left, right = (x, factor) if transposed else (factor, x)
            of_weight = multiply(left, right, transpose_a=True, dtype=ctx.dtypes[1])
        if for_bias:
            wider = torch.promote_types(gradient.dtype, ctx.dtypes[2])
            of_bias = gradient.sum(0, dtype=wider).to(ctx.dtypes[2])
        return of_input, of_weight, of_bias, None, None, None, None, None
