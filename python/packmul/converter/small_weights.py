"""Gives the tensors that their format's scales cannot hold a format that can."""

from __future__ import annotations

from packmul.converter.plan import Decision
from packmul.quantizers.small_weights import FORMAT, MORE_BITS, is_too_small


def holding_small_weights(decision: Decision) -> Decision:
    if decision.is_named or not (decision.is_changed and decision.requested):
        return decision
    if not is_too_small(decision.middle_rows(), decision.format):
        return decision
    return Decision(decision.tensor, FORMAT, FORMAT, more_bits=MORE_BITS)
