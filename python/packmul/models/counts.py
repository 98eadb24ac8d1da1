"""Limits on a configuration's counts, each of which makes transformers build so many objects."""

import re
from collections.abc import Mapping
from typing import Any

from packmul import Error

MOST_LAYERS = 1024
MOST_EXPERTS = 1 << 16

_LIMITS = {
    r"(^|_)(n_layer|layers|blocks|depths?|stages|codebooks|quantizers)$": MOST_LAYERS,
    r"(^|_)(experts|n_head|heads)$": MOST_EXPERTS,
    r"^_?num_labels$": 1 << 20,
}


def check_counts(settings: Mapping[str, Any], where: str) -> None:
    """Also those of the model's parts, such as `text_config`."""
    waiting: list[tuple[object, Any]] = list(settings.items())
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, Mapping):
            # Their keys are the user's words.
            waiting += [] if key in ("label2id", "vocab") else value.items()
        elif isinstance(value, list | tuple):
            waiting += [(key, it) for it in value]
        elif isinstance(value, int | float) and value > MOST_LAYERS:
            for pattern, most in _LIMITS.items():
                if value > most and re.search(pattern, str(key)):
                    raise Error(f"{where}: {key} is {value:,}, and packmul reads at most {most:,}")
