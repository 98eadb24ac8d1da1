"""Quantizes weights together with what was added to them, and measures what that loses."""

import warnings
from math import isfinite, sqrt
from typing import Any, cast

from torch import Tensor

from packmul import Error, PackedTensor, format_info, quantize
from packmul._base.errors import prefixed
from packmul._base.formats import dense_format
from packmul._base.tensors import FLOAT_FORMATS, gather_columns
from packmul._storage import input_orders
from packmul.lora import origins
from packmul.lora.layers import models_of
from packmul.lora.problems import LoraWarning
from packmul.lora.report import BakedLayer, BakeReport
from packmul.lora.weights import row_ranges
from packmul.models.slots import Slot, stored_bytes
from packmul.quantizers import stochastic
from packmul.quantizers.fine_tunes import FineTune, Rounding, Survival, float32, has_changes
from packmul.recipe.rules import fitting_format


def bake_lora(model: Any, format: str | None = None, *, dry_run: bool = False) -> BakeReport:
    """Quantizes a model's LoRAs into its weights for good, with any delta that PEFT has merged.

    Args:
        model: a module or a diffusers pipeline.
        format: for the changed weights that have no more bits already. Too few bits add noise,
            and then this warns. By default each gets the smallest format from its own on that
            keeps the change, which is mostly q8_0. Float layers stay in float.
        dry_run: only measures, and leaves the model as it is.

    Returns:
        How much of each weight's delta survives, and the error. Print it for a summary.

    Raises:
        packmul.Error: names the weight and the cause. The model is then unchanged.
    """
    models = models_of(model)
    if format is not None:
        with prefixed("bake_lora takes a format, and bakes what add_lora added: "):
            format = format_info(format).name
    slots: dict[int, tuple[str, Slot]] = {}
    for component, part in models.items():
        for slot in (it for it in origins.slots_of([part]) if has_changes(it.parameter)):
            slots.setdefault(id(slot.parameter), (f"{component}.{slot.name}".lstrip("."), slot))
    if not slots:
        raise Error("the model has no LoRA to bake; add one with add_lora, or merge one with PEFT")
    formats = {key: _format_for(*named, format) for key, named in slots.items()}

    baked, layers = {}, []
    for key, (name, slot) in slots.items():
        with prefixed(f"cannot bake {name!r} (the model is unchanged): "):
            weight, layer = _baked(name, slot, formats[key], may_grow=format is None)
        layers.append(layer)
        if not dry_run:
            baked[key] = weight
    report = BakeReport(tuple(layers))
    if not dry_run:
        # First, so that a warning that is made an error leaves the model unchanged.
        _warn_of_loss(report, format)
        origins.update(list(models.values()), baked, retie=False)
    return report


def _format_for(name: str, slot: Slot, requested: str | None) -> str | None:
    weight = slot.parameter
    assert isinstance(weight, PackedTensor)
    if weight.is_meta:
        raise Error(f"{name!r} has no values here; bake before offloading")
    if origins.was_float(slot):
        return None
    own = weight._storage.format
    if requested is None or own.bits > format_info(requested).bits:
        requested = dense_format(own).name  # a LoRA leaves no zeros
    return fitting_format(requested, slot.rows.shape[-1])


def _baked(name: str, slot: Slot, asked: str | None, may_grow: bool) -> tuple[Tensor, BakedLayer]:
    wanted = slot.rows
    assert isinstance(wanted, PackedTensor)
    base = wanted.base()
    if asked is None:
        rows = cast(PackedTensor, wanted.flatten(1))
        result = _quantized_again(rows, FLOAT_FORMATS[wanted.dtype], may_grow=False).dequantize()
        result = result.view(wanted.shape)
    else:
        result = _quantized_again(wanted, asked, may_grow)
    parts = (
        Survival.of(*(float32(it[part]) for it in (base, wanted, result)))
        for part in row_ranges(wanted)
    )
    outcome = Survival(*map(sum, zip((0, 0, 0, 0), *parts, strict=True)))
    if not all(map(isfinite, outcome)):
        raise Error(f"its values are not finite in {asked or wanted.dtype}")
    if outcome.delta_squared == 0 and asked is not None:  # quantizing again could only do harm
        result, asked = base, base._storage.format.name
    format = result._storage.format.name if isinstance(result, PackedTensor) else None
    layer = BakedLayer(
        name,
        format,
        sqrt(outcome.delta_squared),
        outcome.survived,
        outcome.error,
        wanted.nbytes,
        stored_bytes(result),
        is_lossy=outcome.is_lossy(format),
        has_more_bits=format != asked,
    )
    return slot.from_matrix(result), layer


def _quantized_again(weight: PackedTensor, format: str, may_grow: bool) -> PackedTensor:
    """With its input scale and order, so that each block keeps the values that suited it."""
    scale, order = weight.input_scale, weight._storage.input_order
    order = None if order is None else input_orders.of_columns(order, weight._geometry)

    def as_stored(values: Tensor) -> Tensor:
        values = values if scale is None else values * scale.cpu()
        return values if order is None else gather_columns(values, order.cpu())

    rounding = Rounding(format)
    if (tune := FineTune.carried_by(weight)) is not None:
        rounding = tune.mapped(as_stored).rounding(format, may_grow=may_grow)
    values = as_stored(float32(weight))
    packed = quantize(values, rounding.format)
    packed = stochastic.redrawn(packed, values) if rounding.is_stochastic else packed
    packed = cast(PackedTensor, packed.to(weight.device, weight.dtype))
    packed = packed if order is None else packed.with_input_order(order)
    return packed if scale is None else packed.with_input_scale(scale)


def _warn_of_loss(report: BakeReport, format: str | None) -> None:
    if report.lossy:
        way_out = (
            "Without format=, a packed weight gets the bits that it needs."
            if format
            else "Even 16 bits blur so small a change, so keep it as an adapter."
        )
        warnings.warn(
            f"Baking loses much of the LoRA in {len(report.lossy)} of {len(report.layers)} "
            f"weights: in all, {report.survived:.0%} of its delta survives, with an error of "
            f"{report.error:.0%} of its size. {way_out} "
            "dry_run=True measures without baking.",
            LoraWarning,
            stacklevel=3,
        )
