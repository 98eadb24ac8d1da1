"""How a request's fields and the model's settings make a sampler."""

import secrets
from typing import Any

import torch

from packmul.cli.serve.bodies import Body
from packmul.fusion.sampler import Sampler, draw_seed

# Dividing by less could overflow, and would all but always give the likeliest token.
_LEAST_TEMPERATURE = 1e-5


def sampler_for(body: Body, defaults: Any, prompt_length: int) -> Sampler:
    """What the body leaves out comes from `defaults`, the model's generation settings."""

    def setting(name: str, neutral: float) -> Any:
        values = getattr(body, name), getattr(defaults, name, None), neutral
        return next(it for it in values if it is not None)

    seed = secrets.randbits(62)
    if body.seed is not None:
        seed = draw_seed(torch.Generator().manual_seed(body.seed))
    temperature = setting("temperature", 1)
    return Sampler(
        prompt_length,
        seed,
        temperature=0 if temperature < _LEAST_TEMPERATURE else temperature,
        top_k=max(0, setting("top_k", 0)),
        top_p=setting("top_p", 1),
        min_p=setting("min_p", 0),
        repetition_penalty=setting("repetition_penalty", 1),
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        biases=list(body.logit_bias.items()),
    )
