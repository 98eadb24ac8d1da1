"""Gives each tensor its part of an importance matrix."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from pathlib import Path

from torch import Tensor

from packmul import Error, quantize
from packmul._base.formats import is_codebook
from packmul._native import Format
from packmul.calibration.statistics import DEAD_CHANNELS
from packmul.converter.plan import Decision

NOT_IN_MATRIX = "not in the importance matrix, so rounded without statistics"

_TABLE = re.compile(r"(^|\.)(token_embd|embed_tokens|wte|shared)\.weight$")


def with_importance(
    decisions: list[Decision], importance: Mapping[str, Tensor], path: Path
) -> list[Decision]:
    if importance.keys().isdisjoint(decision.tensor.name for decision in decisions):
        raise Error(
            f"{path} is for another model: the output has none of its tensors, such as "
            f"{next(iter(importance))!r}"
        )
    return [_with_its_part(d, importance, path) if d.is_rounded else d for d in decisions]


def _with_its_part(decision: Decision, importance: Mapping[str, Tensor], path: Path) -> Decision:
    name, (*experts, _, length) = decision.tensor.name, decision.tensor.shape
    if name not in importance or decision.stored_row:
        return decision if _TABLE.search(name) else replace(decision, notes=(NOT_IN_MATRIX,))
    values = importance[name]
    if values.numel() not in (length, prod(experts) * length):
        raise Error(
            f"{path} is for another model: it has {values.numel()} values for {name!r}, whose "
            f"shape is {list(decision.tensor.shape)}"
        )
    notes = () if values.reshape(-1, length).any(0).all() else (DEAD_CHANNELS,)
    return replace(decision, importance=values, notes=notes)


def quantized_rows(decision: Decision, rows: Tensor, first_row: int) -> list[Tensor]:
    """In pieces, where the rows belong to several experts."""
    if decision.importance is None:
        return [quantize(rows, decision.format, importance=decision.search)]
    importance = decision.importance.reshape(-1, rows.shape[-1])
    height = prod(decision.tensor.shape[:-1]) // len(importance)
    expert, offset = divmod(first_row, height)
    pieces = rows.tensor_split(list(range(height - offset, len(rows), height)))
    return [
        quantize(piece, decision.format, importance=part)
        for piece, part in zip(pieces, importance[expert:], strict=False)
    ]


def codebook_note(decisions: list[Decision]) -> list[str]:
    """For a conversion that has no statistics at all."""
    if not any(it.is_rounded and is_codebook(Format(it.format)) for it in decisions):
        return []
    return ["IQ1 to IQ3 lose much more without --calibration or --imatrix."]
