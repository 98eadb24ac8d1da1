"""Greedy and sampled decoding on a fused model, with speculation.

transformers' own loop reads the prompt, so all ways to give one work. The core picks the tokens.
"""

from copy import copy
from functools import partial
from math import ceil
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
from packmul.fusion.hiding import quickened
from packmul.fusion.programs import family_of, is_fused_decoder
from packmul.fusion.seq2seq_families import SEQ2SEQ
from packmul.fusion.steps import CoreSteps, Steps

_OF_THE_LOOP = {"logits_processor", "stopping_criteria", "generation_config", "streamer"}
_OF_THE_LOOP |= {"logits_to_keep", "tokenizer"}
_OF_ASSISTANTS = {"assistant_model", "inputs_tensor"}
_OF_ENCODER_DECODERS = {"encoder_outputs", "decoder_attention_mask", "decoder_position_ids"}
_STEP_HOOKS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
#: A longer prompt is read in chunks, so that not all of its embeddings are in memory at once.
_PROMPT_CHUNK = 1024


def sample(original: Forward, self: Any, input_ids: Tensor, *args: Any, **options: Any) -> Any:
    """In place of transformers' loop for greedy and sampled decoding."""
    assistant = options.pop("assistant_model", None)
    if args or not _is_usual(self, input_ids, options):
        return original(self, input_ids, *args, **options)
    config, streamer = options["generation_config"], options.get("streamer")
    choices = Choices(input_ids, options["logits_processor"], options["stopping_criteria"], config)
    chunk = config.prefill_chunk_size or _chunk_size(self, input_ids, options)
    output, logits = _read_prompt(partial(original, self, input_ids), options, chunk)
    if _goes_on(choices, choices.pick_from(logits), streamer):
        steps = _steps_after_prompt(self, len(input_ids), options)
        drafts = None
        if len(input_ids) == 1 and _may_speculate(options):
            decoder = decoder_of(self)
            most_positions = family_of(decoder).most_positions(decoder.config)
            positions_left = most_positions - int(steps.positions(1))
            room = min(config.max_length, len(choices.texts[0]) + positions_left)
            drafts = Drafts(room, choices.sampler, assistant)

        calls_back = choices.calls_back or (streamer is not None and _is_foreign(streamer))

        def pick(row: int) -> bool:
            tokens = choices.pick(steps, row, may_have_changed=calls_back)
            return _goes_on(choices, tokens, streamer)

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


def beam_search(original: Forward, self: Any, input_ids: Tensor, *args: Any, **options: Any) -> Any:
    """transformers' own loop, with quicker ways to hide tokens."""
    processors = options.get("logits_processor")
    if _is_fused(self, input_ids) and type(processors) is LogitsProcessorList:
        options["logits_processor"] = LogitsProcessorList(quickened(processors, input_ids.shape[1]))
    return original(self, input_ids, *args, **options)


def _is_fused(model: Any, prompt: Tensor) -> bool:
    return is_fused_decoder(decoder_of(model)) and prompt.is_cpu and not is_observed()


def _is_usual(model: Any, prompt: Tensor, options: dict[str, Any]) -> bool:
    """Whether a step is a call of a fused model on just the next tokens."""
    if not _is_fused(model, prompt):
        return False
    decoder = decoder_of(model)
    if type(model).__module__ != type(decoder).__module__ or model.device.type != "cpu":
        return False
    is_composite, crosses = decoder is not model.base_model, model.config.is_encoder_decoder
    if crosses != (type(decoder).__name__ in SEQ2SEQ):
        return False
    for name in _STEP_HOOKS:
        hook = getattr(getattr(model, name), "__func__", None)
        # Gemma 3's own keeps the images out of the steps, and Whisper's counts positions.
        if not (is_unchanged(hook) if is_composite else hook is getattr(GenerationMixin, name)):
            return False
    asked = options | {"synced_gpus": options.get("synced_gpus") or None}
    unusual = requests(decoder.config, asked)
    if is_composite:
        unusual -= _OF_ENCODER_DECODERS if crosses else OF_IMAGES
    config = options.get("generation_config")
    if config is None or config.output_attentions or config.output_hidden_states:
        return False
    cache = getattr(cache_in(options), "self_attention_cache", cache_in(options))
    has_cache = bool(options.get("use_cache")) and can_page(cache, ())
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


def _chunk_size(model: Any, prompt: Tensor, options: dict[str, Any]) -> int | None:
    """None unless the prompt is long, and no hook or cache of the user's could show the chunks."""
    if prompt.shape[1] <= _PROMPT_CHUNK or getattr(cache_in(options), "_is_user_defined", False):
        return None
    if any(options.get(it) is not None for it in (*OF_IMAGES, "inputs_embeds", "encoder_outputs")):
        return None
    if CoreSteps.of(_steps_after_prompt(model, len(prompt), options)) is None:
        return None
    return ceil(prompt.shape[1] / ceil(prompt.shape[1] / _PROMPT_CHUNK))


def _read_prompt(loop: Forward, options: dict[str, Any], chunk: int | None) -> tuple[Any, Tensor]:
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
    config.do_sample, config.prefill_chunk_size = False, chunk
    once = {
        "generation_config": config,
        "logits_processor": LogitsProcessorList([note]),
        "stopping_criteria": StoppingCriteriaList([stop]),
        "streamer": None,
    }
    return loop(**options | once), seen[0]


def _steps_after_prompt(model: Any, batch: int, options: dict[str, Any]) -> Steps:
    side = "decoder_" if model.config.is_encoder_decoder else ""
    encoded = {it: options.get(it) for it in ("encoder_outputs", "attention_mask") if side}
    cache, mask = cache_in(options), options.get(f"{side}attention_mask")
    following = torch.tensor(cache.get_seq_length())
    if (positions := options.get(f"{side}position_ids")) is not None:
        following = positions[:, -1:] + 1
    elif encoded and mask is not None and family_of(decoder_of(model)).takes_positions:
        following = mask.long().sum(1, keepdim=True)  # Whisper does not count its padding
    return Steps(model, [cache], following.expand(batch, 1), mask, encoded)


def _goes_on(choices: Choices, tokens: list[int], streamer: Any) -> bool:
    have_ended = choices.have_ended()
    if streamer is not None:
        streamer.put(torch.from_numpy(np.array(tokens, np.int64)))  # runs no operator
    return not have_ended
