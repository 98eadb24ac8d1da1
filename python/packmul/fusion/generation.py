"""Greedy and sampled decoding on a fused model, with speculation.

transformers' own loop reads the prompt and picks the first token, so all ways to give a prompt
work. A later step may compute the logits of a draft too, which serve for as long as the tokens
that are picked are the draft's. A row's bits do not depend on the others in so small a call, so
the tokens are those of plain decoding.
"""

import os
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList

from packmul._base.internals import modules_of
from packmul.fusion.cache import can_page
from packmul.fusion.choices import Choices
from packmul.fusion.drafts import Drafts
from packmul.fusion.families import FAMILIES
from packmul.fusion.forward import Forward, cache_in, is_observed, requests
from packmul.fusion.steps import INDEPENDENT_ROWS, Steps
from packmul.models.fusing import MARK

_OF_THE_LOOP = {"logits_processor", "stopping_criteria", "generation_config", "streamer"}
_OF_THE_LOOP |= {"logits_to_keep", "tokenizer"}
_OF_ASSISTANTS = {"assistant_model", "inputs_tensor"}
_STEP_HOOKS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


class _AfterOneToken(StoppingCriteriaList):
    ended: Tensor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.ended = super().__call__(*args, **kwargs)
        return torch.ones_like(self.ended)


def sample(original: Forward, self: Any, input_ids: Tensor, *args: Any, **options: Any) -> Any:
    """In place of transformers' loop for greedy and sampled decoding."""
    assistant = options.pop("assistant_model", None)
    if args or not _is_usual(self, input_ids, options):
        return original(self, input_ids, *args, **options)
    criteria, streamer = options["stopping_criteria"], options.get("streamer")
    first = {
        "stopping_criteria": (once := _AfterOneToken(criteria)),
        "streamer": None
        if streamer is None
        else SimpleNamespace(put=streamer.put, end=lambda: None),
    }
    output = original(self, input_ids, **options | first)
    text = output if isinstance(output, Tensor) else output.sequences
    if not once.ended.all():
        config, processors = options["generation_config"], options["logits_processor"]
        choices = Choices(text, once.ended, processors, criteria, config, output)
        steps = _steps_after_prompt(self, len(text), options)
        drafts = None
        if len(text) == 1 and _may_speculate(options):
            positions_left = self.config.max_position_embeddings - int(steps.positions(1))
            drafts = Drafts(min(config.max_length, text.shape[1] + positions_left), assistant)
        _decode(steps, choices, drafts, streamer)
        text = choices.text()
    if streamer is not None:
        streamer.end()
    if isinstance(output, Tensor):
        return text
    output.sequences = text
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
    decoder = modules_of(model).get(getattr(model, "base_model_prefix", ""))
    if decoder is None or not vars(decoder).get(MARK) or not prompt.is_cpu or is_observed():
        return False
    if type(model).__module__ != type(decoder).__module__ or model.device.type != "cpu":
        return False
    for name in _STEP_HOOKS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            return False
    unusual = requests(model.config, options | {"synced_gpus": options.get("synced_gpus") or None})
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
    is_foreign = any(not type(it).__module__.startswith("transformers.") for it in callbacks)
    is_watched = is_foreign and getattr(cache, "_is_user_defined", False)
    return not is_watched and os.environ.get("PACKMUL_SPECULATE") != "0"


def _steps_after_prompt(model: Any, batch: int, options: dict[str, Any]) -> Steps:
    cache, positions = cache_in(options), options.get("position_ids")
    following = torch.tensor(cache.get_seq_length()) if positions is None else positions[:, -1:] + 1
    return Steps(model, cache, following.expand(batch, 1), options.get("attention_mask"))


def _decode(steps: Steps, choices: Choices, drafts: Drafts | None, streamer: Any) -> None:
    calls_back = choices.calls_back or streamer is not None
    is_over = False
    while not is_over:
        draft = []
        if steps.prepare(may_have_changed=calls_back) and drafts is not None:
            draft = drafts.propose(choices.texts[0], INDEPENDENT_ROWS - 1)
        start = perf_counter()
        steps.run([text[-1] for text in choices.texts] + draft)
        if drafts is not None:
            drafts.note_time(perf_counter() - start, len(draft))
        row = 0
        try:
            while True:
                tokens = choices.pick(steps, row)
                if streamer is not None:
                    streamer.put(torch.tensor(tokens))
                if is_over := choices.have_ended():
                    break
                if row == len(draft) or choices.texts[0][-1] != draft[row]:
                    break
                if calls_back and not steps.is_current():
                    break
                row += 1
        finally:
            steps.take_back(len(draft) - row)
