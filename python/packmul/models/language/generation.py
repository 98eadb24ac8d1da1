"""A file's stop tokens and sampling defaults, as transformers' settings for generation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from packmul import Error
from packmul.models.language.hparams import Hyperparameters

# From transformers' name to the key, and the value's type.
SAMPLING_KEYS: dict[str, tuple[str, type]] = {
    "temperature": ("general.sampling.temp", float),
    "top_k": ("general.sampling.top_k", int),
    "top_p": ("general.sampling.top_p", float),
    "min_p": ("general.sampling.min_p", float),
    "repetition_penalty": ("general.sampling.penalty_repeat", float),
}


def generation_settings(hparams: Hyperparameters) -> dict[str, Any]:
    settings, vocabulary = _sampling(hparams), hparams.vocabulary
    if stops := vocabulary.stops():
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    if suppressed := vocabulary.id_list("suppress_tokens"):
        settings["suppress_tokens"] = suppressed
    return settings


def _sampling(hparams: Hyperparameters) -> dict[str, Any]:
    stated = {}
    for name, (key, kind) in SAMPLING_KEYS.items():
        if (value := hparams.tensors.metadata.get(key)) is None:
            continue
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise Error(f"its key {key!r} must be a number, not {value!r:.60}")
        # The shortest decimal, so that 0.6 comes back as 0.6. All values up to zero mean the same.
        stated[name] = kind(max(float(str(np.float32(value))), 0))
    penalty = stated.pop("repetition_penalty", None)
    settings = {"repetition_penalty": penalty} if penalty else {}
    # llama.cpp always samples, unless the temperature is zero.
    if stated and stated.get("temperature") != 0:
        settings |= stated | {"do_sample": True}
    return settings
