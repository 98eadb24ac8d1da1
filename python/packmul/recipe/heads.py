"""Rounds a language model's head by what its last norm says about the inputs, with no data.

A few of GPT-2's last features are hundreds of times the rest, and multiply the head's errors. The
norm that makes them has its largest gains and biases there.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# In no block, and not that of an encoder or a vision tower.
_LAST_NORM = re.compile(
    r"((?!encoder|vis)[^\d.][^.]*\.)*(output_norm|ln_f|(final_)?(layer_?)?norm)\.bias"
)
# Below this many times the median, the largest mean square tells too little.
_OUTLIER = 16


def last_norm(shapes: Mapping[str, tuple[int, ...]], width: int) -> tuple[str, ...]:
    """The names of its gain and bias among a model's tensors; none, unless it has both."""
    biases = [name for name in shapes if _LAST_NORM.fullmatch(name)]
    names = (biases[0].removesuffix("bias") + "weight", biases[0]) if len(biases) == 1 else ()
    return names if all(shapes.get(name) == (width,) for name in names) else ()


def head_importance(gain: Tensor, bias: Tensor) -> Tensor | None:
    squares = (gain.detach().float().square() + bias.detach().float().square()).flatten()
    usual = squares.median()
    if not (squares.isfinite().all() and squares.max() > _OUTLIER * usual > 0):
        return None
    # A tied head is also looked up, so no channel counts for less than usual.
    return squares.clamp_min(usual)
