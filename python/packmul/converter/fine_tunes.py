"""Settles the format and the rounding of tensors that hold a fine-tune."""

from __future__ import annotations

from dataclasses import replace

from packmul.converter.plan import Decision
from packmul.converter.source import Source
from packmul.quantizers.fine_tunes import MORE_BITS, FineTune, search_for_old_scales


def keeping_fine_tunes(
    decisions: list[Decision], source: Source, *, may_grow: bool
) -> list[Decision]:
    """A tensor whose format a pattern has named never grows."""
    settled, lost = [], []
    for decision in decisions:
        if (tune := _fine_tune(decision)) is not None:
            rounding = tune.rounding(decision.format, may_grow=may_grow and not decision.is_named)
            decision = replace(decision, is_stochastic=rounding.is_stochastic)
            if (wider := rounding.format) != decision.format:
                decision = replace(
                    decision, format=wider, requested=wider, reason=None, more_bits=MORE_BITS
                )
            lost += [decision.format] if rounding.is_lost else []
        if decision.is_rounded and decision.tensor.size:
            search = search_for_old_scales(decision.middle_rows(), decision.format)
            decision = replace(decision, search=search)
        settled.append(decision)
    if lost:
        source.notes.append(
            f"The fine-tune of {len(lost)} tensors is lost in {lost[0]}, which can only round to "
            "nearest. Give them another format, or convert the adapter on its own."
        )
    return settled


def _fine_tune(decision: Decision) -> FineTune | None:
    tensor = decision.tensor
    if not decision.is_changed or not tensor.size:
        return None
    if tensor.fine_tune is not None and (tune := tensor.fine_tune(tensor.shape[-1])) is not None:
        return tune.mapped(decision.recut)
    if not decision.is_rounded:
        return None
    return FineTune.merged_into(decision.middle_rows(), decision.format)
