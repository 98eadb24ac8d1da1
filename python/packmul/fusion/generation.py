"""Greedy and sampled decoding on a fused model, with speculation.

transformers' own loop reads the prompt, so all ways to give one work. The core picks the tokens.
"""

from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from packmul.fusion.cache import can_page
from packmul.fusion.calls import Forward, is_observed, is_unchanged
from packmul.fusion.choices import Choices
from packmul.fusion.drafts import Drafts, may_draft, run_step
from packmul.fusion.families import FAMILIES, decoder_of
from packmul.fusion.forward import OF_IMAGES, cache_in, requests
from packmul.fusion.steps import Steps
from packmul.models.fusing import MARK

_OF_THE_LOOP = {"logits_processor", "stopping_criteria", "generation_config", "streamer"}
_OF_THE_LOOP |= {"logits_to_keep", "tokenizer"}
_OF_ASSISTANTS = {"assistant_model", "inputs_tensor"}
_STEP_HOOKS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


def sample(original: Forward, self: Any, input_ids: Tensor, *args: Any, **options: Any) -> Any:
    """In place of transformers' loop for greedy and sampled decoding."""
    assistant = options.pop("assistant_model", None)
    if args or not _is_usual(self, input_ids, options):
        return original(self, input_ids, *args, **options)
    config, streamer = options["generation_config"], options.get("streamer")
    choices = Choices(input_ids, options["logits_processor"], options["stopping_criteria"], config)
    output, logits = _read_prompt(partial(original, self, input_ids), options)
    if _goes_on(choices, choices.pick_from(logits), streamer):
        steps = _steps_after_prompt(self, len(input_ids), options)
        drafts = None
        if len(input_ids) == 1 and _may_speculate(options):
            most_positions = decoder_of(self).config.max_position_embeddings
            positions_left = most_positions - int(steps.positions(1))
            room = min(config.max_length, len(choices.texts[0]) + positions_left)
            drafts = Drafts(room, choices.sampler, assistant)

        def pick(row: int) -> bool:
            return _goes_on(choices, choices.pick(steps, row), streamer)

        calls_back = choices.calls_back or (streamer is not None and _is_foreign(streamer))
        while run_step(steps, drafts, choices.texts, pick, calls_back=calls_back):
            pass
    if streamer is not None:
        streamer.end()
    if isinstance(output, Tensor):
        return choices.text()
    for name, it in {"sequences": choices.text(), **choices.records}.items():
        setattr(output, name, it)
    return output


def assisted(original: Forward, self: Any, input_ids: Tensor, *args: Any, **options: Any) -> Any:
    """An assistant with the same vocabulary drafts for the loop above."""
    assistant = options.get("assistant_model")
    plain = {name: it for name, it in options.items() if name not in _OF_ASSISTANTS}
    is_known = type(getattr(assistant, "base_model", None)).__name__ in FAMILIES
    is_known &= not getattr(options.get("generation_config"), "assistant_ensemble_weight", None)
    if args or not is_known or not _is_usual(self, input_ids, plain):
        return original(self, input_ids, *args, **options)
    plain.pop("tokenizer", None)
    return self._sample(input_ids, assistant_model=assistant, **plain)


def _is_usual(model: Any, prompt: Tensor, options: dict[str, Any]) -> bool:
    """Whether a step is a call of a fused model on just the next tokens."""
    decoder = decoder_of(model)
    if decoder is None or not vars(decoder).get(MARK) or not prompt.is_cpu or is_observed():
        return False
    if type(model).__module__ != type(decoder).__module__ or model.device.type != "cpu":
        return False
    is_multimodal = decoder is not model.base_model
    for name in _STEP_HOOKS:
        hook = getattr(getattr(model, name), "__func__", None)
        # A multimodal model's own only keeps the images' inputs out of the steps.
        if not (is_unchanged(hook) if is_multimodal else hook is getattr(GenerationMixin, name)):
            return False
    asked = options | {"synced_gpus": options.get("synced_gpus") or None}
    unusual = requests(decoder.config, asked)
    unusual -= OF_IMAGES if is_multimodal else set()
    config = options.get("generation_config")
    if config is None or config.output_attentions or config.output_hidden_states:
        return False
    has_cache = bool(options.get("use_cache")) and can_page(cache_in(options), ())
    return has_cache and unusual <= _OF_THE_LOOP


def _may_speculate(options: dict[str, Any]) -> bool:
    """Not if the user's code could act on a draft that it finds in the cache."""
    cache = cache_in(options)
    callbacks = [*options["logits_processor"], *options["stopping_criteria"]]
    # Reading a sliding layer's tensors drops the tokens that taking a draft back needs.
    if options.get("streamer") is not None and any(cache.is_sliding):
        callbacks.append(options["streamer"])
    is_watched = any(map(_is_foreign, callbacks)) and getattr(cache, "_is_user_defined", False)
    return not is_watched and may_draft()


def _is_foreign(callback: object) -> bool:
    """Whether it may run the user's code, which could change the model or its cache."""
    kind = type(callback)
    replaces_a_method = any(
        callable(getattr(kind, it, None)) for it in getattr(callback, "__dict__", ())
    )
    return replaces_a_method or not kind.__module__.startswith(("transformers.", "packmul."))


def _read_prompt(loop: Forward, options: dict[str, Any]) -> tuple[Any, Tensor]:
    """Runs transformers' loop for one step, and gives its output and the logits.

    The token that it picks is not used, so it gets only one to pick from.
    """
    seen = []

    def note(_: Tensor, logits: Tensor) -> Tensor:
        seen.append(logits)
        return logits.new_zeros(len(logits), 1)

    def stop(ids: Tensor, _: object) -> Tensor:
        return torch.ones(len(ids), dtype=torch.bool)

    config = copy(options["generation_config"])
    config.do_sample = False
    once = {
        "generation_config": config,
        "logits_processor": LogitsProcessorList([note]),
        "stopping_criteria": StoppingCriteriaList([stop]),
        "streamer": None,
    }
    return loop(**options | once), seen[0]


def _steps_after_prompt(model: Any, batch: int, options: dict[str, Any]) -> Steps:
    cache, positions = cache_in(options), options.get("position_ids")
    following = torch.tensor(cache.get_seq_length()) if positions is None else positions[:, -1:] + 1
    return Steps(model, cache, following.expand(batch, 1), options.get("attention_mask"))


def _goes_on(choices: Choices, tokens: list[int], streamer: Any) -> bool:
    have_ended = choices.have_ended()
    if streamer is not None:
        streamer.put(torch.from_numpy(np.array(tokens, np.int64)))  # runs no operator
    return not have_ended
