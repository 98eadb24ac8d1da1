"""Quantizes weights together with what was added to them, and measures what that loses."""

from __future__ import annotations

import warnings
from math import sqrt
from typing import Any, cast

import torch
from torch import Tensor

from packmul import Error, PackedTensor, format_info, quantize
from packmul._storage import input_orders
from packmul.lora import origins
from packmul.lora.components import models_of
from packmul.lora.problems import LoraWarning
from packmul.lora.report import BakedLayer, BakeReport
from packmul.lora.weights import float32, row_ranges
from packmul.models.plan import nearest_format
from packmul.models.slots import Slot, stored_bytes


def bake_lora(model: Any, format: str | None = None, *, dry_run: bool = False) -> BakeReport:
    """Quantizes a model's LoRAs into its weights for good, with any delta that PEFT has merged.

    Rounding back to a narrow format erases a small change. If much is lost, this warns.

    Args:
        model: a module or a diffusers pipeline.
        format: a wider format for the changed weights, such as "q8_0". By default each keeps its
            own, as does one that already has more bits. Float layers stay in float.
        dry_run: only measures, and leaves the model as it is.

    Returns:
        How much of each weight's delta survives, and the error. Print it for a summary.

    Raises:
        packmul.Error: names the weight and the cause. The model is then unchanged.
    """
    models = models_of(model)
    if format is not None:
        format = _checked_format(format)
    slots: dict[int, tuple[str, Slot]] = {}
    for component, part in models.items():
        for slot in filter(_has_additions, origins.slots_of([part])):
            slots.setdefault(id(slot.parameter), (f"{component}.{slot.name}".lstrip("."), slot))
    if not slots:
        raise Error("the model has no LoRA to bake; add one with add_lora, or merge one with PEFT")
    formats = {key: _format_for(*named, format) for key, named in slots.items()}

    baked, layers = {}, []
    for key, (name, slot) in slots.items():
        try:
            weight, layer = _baked(name, slot, formats[key])
        except Error as error:
            raise Error(f"cannot bake {name!r} (the model is unchanged): {error}") from error
        layers.append(layer)
        if not dry_run:
            baked[key] = weight
    report = BakeReport(tuple(layers))
    if not dry_run:
        # First, so that a warning that is made an error leaves the model unchanged.
        _warn_of_loss(report)
        origins.update(list(models.values()), baked, retie=False)
    return report


def _checked_format(format: str) -> str:
    try:
        return format_info(format).name
    except Error as error:
        raise Error(f"bake_lora takes a format, and bakes what add_lora added: {error}") from error


def _has_additions(slot: Slot) -> bool:
    weight = slot.parameter
    return isinstance(weight, PackedTensor) and weight.nbytes > weight.base().nbytes


def _format_for(name: str, slot: Slot, requested: str | None) -> str | None:
    weight = slot.parameter
    assert isinstance(weight, PackedTensor)
    if weight.is_meta:
        raise Error(f"{name!r} has no values here; bake before offloading")
    if origins.was_float(slot):
        return None
    own = weight._storage.format
    if requested is None or own.bits > format_info(requested).bits:
        requested = "int8" if own.is_sparse else own.name  # a LoRA leaves no zeros
    length = slot.matrix.shape[-1]
    if length % format_info(requested).block_values == 0:
        return requested
    return nearest_format(requested, length) or "f32"


def _baked(name: str, slot: Slot, format: str | None) -> tuple[Tensor, BakedLayer]:
    wanted = slot.matrix
    assert isinstance(wanted, PackedTensor)
    base = wanted.base()
    result = wanted.dequantize() if format is None else _quantized_again(wanted, format)
    sums = torch.zeros(3, dtype=torch.float64)
    for rows in row_ranges(wanted):
        before = float32(base[rows])
        delta, change = ((float32(it[rows]) - before).double() for it in (wanted, result))
        products = delta * delta, delta * change, (change - delta) ** 2
        sums += torch.stack([product.sum() for product in products])
    if not sums.isfinite().all():
        raise Error(f"its values are not finite in {format or wanted.dtype}")
    size, kept, off = sums.tolist()
    if size == 0 and format is not None:  # quantizing again could only do harm
        result, format = base, base._storage.format.name
    survived, error = (kept / size, sqrt(off / size)) if size else (1.0, 0.0)
    sizes = wanted.nbytes, stored_bytes(result)
    return slot.from_matrix(result), BakedLayer(name, format, sqrt(size), survived, error, *sizes)


def _quantized_again(weight: PackedTensor, format: str) -> PackedTensor:
    """With its input scale and order, so that each block keeps the values that suited it."""
    scale, order = weight.input_scale, weight._storage.input_order
    if order is None or (order := input_orders.of_columns(order, weight._geometry)) is None:
        return quantize(weight, format, input_scale=scale)
    stored = input_orders.gathered(weight.dequantize(torch.float32), order)
    packed = quantize(stored, format, input_scale=None if scale is None else scale[order])
    return cast(PackedTensor, packed.with_input_order(order).to(weight.dtype))


def _warn_of_loss(report: BakeReport) -> None:
    if report.lossy:
        warnings.warn(
            f"Baking loses much of the LoRA in {len(report.lossy)} of {len(report.layers)} "
            f"weights: in all, {report.survived:.0%} of its delta survives, with an error of "
            f"{report.error:.0%} of its size. A wider format= loses less, and leaving the LoRA "
            "beside the weights nothing. dry_run=True measures without baking.",
            LoraWarning,
            stacklevel=3,
        )
