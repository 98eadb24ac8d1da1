"""The `forward` of a fused model with its head, and speculation under `generate`.

transformers' own loop picks every token. A step only computes the logits of a draft along with
its own, and hands them out for as long as the loop picks the draft's tokens. A row's bits do not
depend on the others in so small a call, so the tokens are those of plain decoding.
"""

import os
from collections import deque
from contextvars import ContextVar
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from packmul._base.internals import modules_of
from packmul._base.precision import current_precision
from packmul._native import Error
from packmul.fusion import MARK
from packmul.fusion.builder import Builder, Reader, UnfusableError
from packmul.fusion.cache import PagedLayer, can_page
from packmul.fusion.drafts import AssistantDrafts, NgramDrafts, Rate
from packmul.fusion.families import FAMILIES, has_fixed_frequencies
from packmul.fusion.forward import Forward, cache_in, is_observed, kept_tokens, requests
from packmul.fusion.programs import Programs, programs_of
from packmul.fusion.watch import Watch
from packmul.tensor import PackedTensor

#: With the step's own token, the most rows whose bits do not depend on each other.
_LONGEST_DRAFT = 15
_ONLY_FOR_ASSISTANTS = {"assistant_model", "assistant_tokenizer", "inputs_tensor", "tokenizer"}


def head_forward(original: Forward, self: Any, *args: Any, **kwargs: Any) -> Any:
    decoder = modules_of(self).get(self.base_model_prefix)
    if decoder is None or not vars(decoder).get(MARK):
        return original(self, *args, **kwargs)
    if (lookahead := _lookahead.get()) is not None and not args and lookahead.serves(self, kwargs):
        return lookahead.step(original, kwargs)
    kept = kwargs.get("logits_to_keep")
    if type(kept) is not int or kept < 1 or _is_seen(Reader(decoder, "", Watch())):
        return original(self, *args, **kwargs)
    token = kept_tokens.set((decoder, kept))
    try:
        return original(self, *args, **kwargs)
    finally:
        kept_tokens.reset(token)


def _is_seen(it: Reader) -> bool:
    return it.is_intercepted() or it.has_hooks()


class Lookahead:
    """The steps of one text's generation."""

    def __init__(self, model: Any, prompt: Tensor, cache: Any, most_tokens: int) -> None:
        self._model, self._cache, self._most_tokens = model, cache, most_tokens
        self._decoder = modules_of(model)[model.base_model_prefix]
        self._text: list[int] = prompt[0].tolist()
        self._ngrams = NgramDrafts()
        self.assistant: AssistantDrafts | None = None
        #: The tokens of the draft that are in the cache but not yet picked, with their logits.
        self._ahead: deque[tuple[int, Tensor]] = deque()
        self._output: Any = None
        self._has_started = False
        self._programs: Programs | None = None
        self._precision = current_precision()
        self._watch = Watch()
        self.is_possible = self._is_rest_plain()
        self._step_seconds = 0.0
        self._cost = Rate(0.12)

    def has_cache_of(self, arguments: dict[str, Any]) -> bool:
        return cache_in(arguments) is self._cache

    def serves(self, model: Any, arguments: dict[str, Any]) -> bool:
        """Logits processors may call the model too, with caches of their own."""
        if model is not self._model or not self.has_cache_of(arguments):
            return False
        is_prompt, self._has_started = not self._has_started, True
        ids = arguments.get("input_ids")
        return not is_prompt and ids is not None and ids.shape == (1, 1)

    def step(self, original: Forward, arguments: dict[str, Any]) -> Any:
        self._text.append(token := int(arguments["input_ids"]))
        self._ngrams.note(self._text)
        if self.assistant is not None:
            self.assistant.note(self._text)
        if self._ahead and self._ahead[0][0] == token and self._is_unchanged():
            return self._output_with(self._ahead.popleft()[1])
        self.take_back_draft()
        draft = self._draft(arguments)
        start = perf_counter()
        output = original(self._model, **(_with_draft(arguments, draft) if draft else arguments))
        self._note_time(perf_counter() - start, len(draft))
        if not draft:
            return output
        self._output, (first, *rest) = output, output.logits.split(1, dim=1)
        self._ahead.extend(zip(draft, rest, strict=True))
        return self._output_with(first)

    def take_back_draft(self) -> None:
        if self._ahead:
            self._cache.crop(-len(self._ahead))
            self._ahead.clear()

    def _output_with(self, logits: Tensor) -> Any:
        return type(self._output)(**{**self._output, "logits": logits})

    def _is_rest_plain(self) -> bool:
        """Whether all around the decoder's layers treats each token by itself, and unseen."""
        model, decoder = (Reader(it, "", self._watch) for it in (self._model, self._decoder))
        rest = [decoder.child(it) for it in modules_of(self._decoder)]
        head, build = model.child("lm_head"), Builder()
        try:
            build.linear(head, build.operators.input(self._model.config.hidden_size))
        except (UnfusableError, Error):
            return False
        # PyTorch's dense product changes its order of summation with the rows.
        is_packed = isinstance(head.module, nn.Linear) and isinstance(
            head.module.weight, PackedTensor
        )
        return (
            is_packed
            and has_fixed_frequencies(self._decoder)
            and not any(map(_is_seen, [decoder, *rest]))
        )

    def _is_unchanged(self) -> bool:
        return (
            self._watch.holds()
            and programs_of(self._decoder) is self._programs
            and current_precision() is self._precision
            and not is_observed()
        )

    def _draft(self, arguments: dict[str, Any]) -> list[int]:
        most, cost = min(_LONGEST_DRAFT, self._most_tokens - len(self._text) - 1), self._cost.value
        draft = self._ngrams.propose(self._text, most, cost)
        if len(draft) < 3 and self.assistant is not None and self._step_seconds:
            draft = self.assistant.propose(self._text, most, cost, self._step_seconds) or draft
        return draft if draft and self._can_check(arguments) else []

    def _can_check(self, arguments: dict[str, Any]) -> bool:
        if not self._watch.holds():
            self._watch = Watch()
            self.is_possible = self._is_rest_plain()
        self._programs, self._precision = programs_of(self._decoder), current_precision()
        return (
            self.is_possible
            and self._programs is not None
            and self._programs.whole is not None
            and requests(self._model.config, arguments) <= {"logits_to_keep"}
            and all(isinstance(it, PagedLayer) for it in self._cache.layers)
            and not is_observed()
        )

    def _note_time(self, seconds: float, drafted: int) -> None:
        """What a draft costs depends on the model and the machine. It never changes a token."""
        if not drafted:
            self._step_seconds = min(seconds, 1.05 * self._step_seconds or seconds)
        elif self._step_seconds:
            self._cost.add(min(1, max(0.02, (seconds / self._step_seconds - 1) / drafted)))


def _with_draft(arguments: dict[str, Any], draft: list[int]) -> dict[str, Any]:
    ids = arguments["input_ids"]
    more = {"input_ids": torch.cat([ids, ids.new_tensor([draft])], 1), "logits_to_keep": 0}
    if (position := arguments.get("position_ids")) is not None:
        more["position_ids"] = position + torch.arange(len(draft) + 1)
    if (mask := arguments.get("attention_mask")) is not None:
        more["attention_mask"] = torch.cat([mask, mask.new_ones(1, len(draft))], 1)
    return arguments | more


_lookahead: ContextVar[Lookahead | None] = ContextVar("packmul.lookahead", default=None)


def _lookahead_for(
    model: Any, prompt: Tensor, config: Any, options: dict[str, Any]
) -> Lookahead | None:
    """None unless this generation can speculate."""
    decoder = modules_of(model).get(model.base_model_prefix)
    cache = cache_in(options)
    if decoder is None or not vars(decoder).get(MARK) or len(prompt) != 1:
        return None
    if not options.get("use_cache") or not can_page(cache, ()):
        return None
    room = getattr(model.config, "max_position_embeddings", config.max_length)
    lookahead = Lookahead(model, prompt, cache, min(room, config.max_length))
    return lookahead if lookahead.is_possible else None


def _run(loop: Forward, lookahead: Lookahead | None) -> Any:
    if lookahead is None or os.environ.get("PACKMUL_SPECULATE") == "0":
        return loop()
    token = _lookahead.set(lookahead)
    try:
        return loop()
    finally:
        _lookahead.reset(token)
        lookahead.take_back_draft()


def sample(original: Forward, self: Any, input_ids: Tensor, *args: Any, **options: Any) -> Any:
    """transformers' loop for greedy and sampled decoding."""
    config, running = options.get("generation_config"), _lookahead.get()
    is_new = config is not None and not (running and running.has_cache_of(options))
    lookahead = _lookahead_for(self, input_ids, config, options) if is_new else None
    return _run(partial(original, self, input_ids, *args, **options), lookahead)


def assisted(original: Forward, self: Any, input_ids: Tensor, *args: Any, **options: Any) -> Any:
    """With an assistant of the same vocabulary, the plain loop takes its drafts."""
    config, assistant = options.get("generation_config"), options.get("assistant_model")
    is_known = type(getattr(assistant, "base_model", None)).__name__ in FAMILIES
    is_alike = is_known and options.get("assistant_tokenizer") is None
    lookahead = _lookahead_for(self, input_ids, config, options) if config and is_alike else None
    if lookahead is None:
        return original(self, input_ids, *args, **options)
    lookahead.assistant = AssistantDrafts(assistant)
    plain = {name: it for name, it in options.items() if name not in _ONLY_FOR_ASSISTANTS}
    return _run(partial(self._sample, input_ids, *args, **plain), lookahead)
