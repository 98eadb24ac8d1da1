"""Replaces a model's weights with packed ones: all of them, or on any failure none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from packmul import Error
from packmul._base.errors import printable_errors
from packmul._base.progress import progress_bar
from packmul.checkpoints.resuming import mark_packed
from packmul.models.patterns import LayerFilter
from packmul.models.plan import Decision, LayerFormats, Recipe
from packmul.models.pruning import SPARSE, Pruning
from packmul.models.report import QuantizationReport
from packmul.models.slots import Slot, check_is_module, stored_bytes
from packmul.recipe.mixtures import name_with_options

if TYPE_CHECKING:
    from packmul.calibration.model import Calibration, Guidance

# Under a size budget, the plan starts from this: it fits every row that a smaller format does.
_BEFORE_BUDGET = "q8_0"


class Interrupted(Error, KeyboardInterrupt):
    """Ctrl-C while packing. Handlers of either base class catch it."""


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
    progress: bool = True,
) -> QuantizationReport:
    """Packs a model's linear, embedding, attention, expert and 1 x 1 convolution weights in place.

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
        method: how to use them: "importance" (the default), "gptq", "awq", "awq+gptq" or
            "smoothquant".
        bits: in place of `format`, the most bits a packed weight may take on average. Each gets
            its format by its effect on the model's output for the calibration data.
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
    start = name_with_options(format, group_size, scaling, scale_dtype) or _BEFORE_BUDGET
    pruning, is_calibrated = Pruning(sparsity, block), calibration is not None
    recipe = Recipe(
        start, filter, layer_formats, pruning, importance, pure=pure, is_calibrated=is_calibrated
    )
    if calibration is None:
        if method is not None or bits is not None:
            raise Error(f"{'bits' if method is None else 'method'} needs calibration data")
        return apply_recipe(model, recipe, progress=progress)
    if importance is not None:
        raise Error("give either importance or calibration data, which measures it")
    from packmul.calibration.model import Calibration  # it builds on this package

    return apply_recipe(model, recipe, Calibration(calibration, method, bits), progress=progress)


def apply_recipe(
    model: nn.Module, recipe: Recipe, calibration: Calibration | None = None, *, progress: bool
) -> QuantizationReport:
    decisions = {decision.slots[0]: decision for decision in recipe.plan(model)}
    chosen = [decision for decision in decisions.values() if decision.format is not None]
    recipe.check(chosen)
    replacements: dict[Slot, nn.Parameter] = {}
    work: Iterable[tuple[Decision, Guidance | None]] = ((decision, None) for decision in chosen)
    try:
        if calibration is not None:
            work = calibration.run(model, chosen, progress=progress)
        weights = sum(decision.slots[0].parameter.numel() for decision in chosen)
        with progress_bar("Packing", weights, progress) as bar:
            for decision, guidance in work:
                decisions[decision.slots[0]] = decision
                replacements |= pack(decision, guidance)
                bar.update(decision.slots[0].parameter.numel())
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted("interrupted; the model is unchanged") from None
    outcome = report(list(decisions.values()), replacements)
    _install(replacements)
    mark_packed(model)
    return outcome


@contextmanager
def _naming(slot: Slot) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"interrupted at {slot.name}; the model is unchanged") from None
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise Error(f"cannot pack {slot.name} (the model is unchanged): {cause}") from error


def pack(decision: Decision, guidance: Guidance | None = None) -> dict[Slot, nn.Parameter]:
    """The parameter for each of its slots, which share their values."""
    first, *_ = slots = decision.slots
    with _naming(first):
        if guidance is None:
            packed = first.as_matrix(decision.pack(first, first.parameter.detach()))
        else:
            packed = guidance.pack(decision, first.matrix)
    by_orientation = {
        slot.transposed: nn.Parameter(slot.from_matrix(packed), requires_grad=False)
        for slot in slots
    }
    return {slot: by_orientation[slot.transposed] for slot in slots}


def _install(replacements: dict[Slot, nn.Parameter]) -> None:
    try:
        for slot, parameter in replacements.items():
            with _naming(slot):
                setattr(slot.module, slot.attribute, parameter)
    except BaseException:
        for slot in replacements:
            slot.restore()
        raise


def report(decisions: list[Decision], replacements: dict[Slot, nn.Parameter]) -> QuantizationReport:
    weights, vectors = [], []
    for decision in decisions:
        first = decision.slots[0]
        if first.is_vector:
            vectors.append(first.parameter)
            continue
        result = replacements.get(first, first.parameter)
        before = stored_bytes(first.parameter)
        weights.append(decision.report(result, before))
    return QuantizationReport.of(weights, vectors)
