"""One step of several texts of any lengths, for continuous batching."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packmul.fusion.cache import can_page
from packmul.fusion.calls import is_observed
from packmul.fusion.families import decoder_of, has_fixed_frequencies
from packmul.fusion.forward import SeveralCaches, cache_name, requests
from packmul.fusion.programs import Batch, Programs, programs_of


def shared_programs(model: Any, caches: Sequence[Any]) -> Programs | None:
    """The model's, if the core can run whole steps on these caches."""
    decoder = decoder_of(model)
    is_usual = decoder is not None and not is_observed() and not requests(decoder.config, {})
    programs = programs_of(decoder) if is_usual and has_fixed_frequencies(decoder) else None
    if programs and programs.whole and all(can_page(it, programs.windows) for it in caches):
        return programs
    return None


@torch.no_grad()
def step(model: Any, texts: Sequence[tuple[list[int], Any]]) -> Tensor:
    """Appends each text's new tokens to its `DynamicCache`, and gives the logits of its last.

    In a fused model all texts share one pass over the weights.
    """
    name = cache_name(type(model).forward)
    if programs := shared_programs(model, [cache for _, cache in texts]):
        ids = torch.tensor([[token for tokens, _ in texts for token in tokens]])
        positions = torch.cat([it.get_seq_length() + torch.arange(len(new)) for new, it in texts])
        caches = SeveralCaches(programs, [Batch(len(new), 1, it) for new, it in texts])
        logits: Tensor = model(input_ids=ids, position_ids=positions[None], **{name: caches}).logits
        return logits[0]
    options = {"use_cache": True, "logits_to_keep": 1}
    outputs = (
        model(torch.tensor([tokens], device=model.device), **{name: cache}, **options)
        for tokens, cache in texts
    )
    return torch.stack([it.logits[0, -1] for it in outputs])
