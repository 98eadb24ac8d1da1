"""`quantize_model`: makes a recipe of its arguments, and applies it with any calibration."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from packmul import Error
from packmul._base.errors import printable_errors
from packmul.calibration.batches import checked_batches
from packmul.calibration.budget import checked_bits
from packmul.calibration.driver import Calibration
from packmul.calibration.methods import Method
from packmul.models.fusing import set_fused
from packmul.models.packing import apply_recipe
from packmul.models.parameters import ModelTensor
from packmul.models.patterns import LayerFilter
from packmul.models.plan import BEFORE_BUDGET, LayerFormats, ModelRecipe
from packmul.models.pruning import SPARSE, Pruning
from packmul.models.report import QuantizationReport
from packmul.models.slots import check_is_module
from packmul.recipe.mixtures import name_with_options


@printable_errors()
def quantize_model(
    model: nn.Module,
    format: str | None = None,
    *,
    pure: bool = False,
    group_size: int | None = None,
    scaling: str | None = None,
    scale_dtype: torch.dtype | None = None,
    filter: LayerFilter | None = None,
    layer_formats: LayerFormats | None = None,
    sparsity: float | None = None,
    block: Sequence[int] | None = None,
    importance: Mapping[str, Tensor] | None = None,
    calibration: Iterable[Any] | None = None,
    method: str | None = None,
    bits: float | None = None,
    fuse: bool = True,
    progress: bool = True,
) -> QuantizationReport:
    """Packs a model's linear, embedding, attention, expert and convolution weights in place.

    Most matrices get the format. The head, convolutions, the layers that a mixture favours and
    those whose rows the format does not fit get more bits, and small layers stay in float.
    Tied weights stay one copy.

    Args:
        model: any module; its layers keep their classes.
        format: a name from `packmul.formats()`, or a mixture such as "q4_k_m".
        pure: gives every matrix the named format, even one that would destroy the model.
        group_size, scaling, scale_dtype: its options, as in `quantize`. In `layer_formats` they
            are part of a name: "int4_g32".
        filter: called with a layer's name and module; a false result leaves the layer in float.
        layer_formats: maps glob patterns to formats, or to None for float. A pattern matches a
            layer's whole name or its end ("mlp.down_proj"), and the first match counts.
        sparsity, block: prune each weight that gets sparse_int8, as `packmul.sparsify` does.
        importance: maps layers' names to the mean squares of their inputs, to round and prune by.
        calibration: batches of the model's inputs: tensors, tuples or dicts of keyword arguments.
            A sentence-transformers model also takes plain texts, and a cross-encoder pairs of them.
        method: how to use them: "importance" (the default), "gptq", "awq", "awq+gptq" or
            "smoothquant".
        bits: in place of `format`, the most bits a packed weight may take on average. Each gets
            its format by its effect on the model's output for the calibration data.
        fuse: whether a language model runs its layers in the core, as after `packmul.fuse`.
        progress: whether to show progress on stderr.

    Returns:
        What became of each weight. Print it for a summary.

    Raises:
        packmul.Error: names the layer and the cause. The model is then unchanged.
    """
    check_is_module("quantize_model", model)
    if (format is None) == (bits is None):
        raise Error("quantize_model needs either a format or bits")
    if bits is not None and sparsity:
        raise Error(f"pruning needs the format {SPARSE}, not bits")
    start = name_with_options(format, group_size, scaling, scale_dtype) or BEFORE_BUDGET
    pruning, is_calibrated = Pruning(sparsity, block), calibration is not None
    recipe = ModelRecipe(
        start, filter, layer_formats, pruning, importance, pure=pure, is_calibrated=is_calibrated
    )
    if calibration is None:
        if method is not None or bits is not None:
            raise Error(f"{'bits' if method is None else 'method'} needs calibration data")
        report = apply_recipe(model, recipe, progress=progress)
    else:
        if importance is not None:
            raise Error("give either importance or calibration data, which measures it")
        named, bits = Method.named(method), None if bits is None else checked_bits(bits)
        batches = checked_batches(calibration, model)
        driver = Calibration[ModelTensor](model, batches, named, progress=progress)
        report = apply_recipe(model, recipe, partial(driver.run, bits=bits), progress=progress)
    set_fused(model, fuse)
    return report
