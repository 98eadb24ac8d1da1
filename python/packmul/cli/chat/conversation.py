"""The turns of a chat, and the cache that spares the model from reading them again."""

import argparse
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from packmul import Error
from packmul.cli.run.text import TextStream, encode_chat, end_tokens
from packmul.fusion.forward import cache_in, cache_name


class Conversation:
    def __init__(
        self, model: Any, tokenizer: Any, context: int, arguments: argparse.Namespace
    ) -> None:
        self._model, self._tokenizer, self._context = model, tokenizer, context
        self._ends, self._longest_answer = end_tokens(model, tokenizer), arguments.max_new_tokens
        self._system = [{"role": "system", "content": arguments.system}] if arguments.system else []
        self._sampling: dict[str, Any] = {}
        if (temperature := arguments.temperature) is not None:
            self._sampling = {"do_sample": temperature > 0, "temperature": temperature or 1.0}
        self._turns: list[dict[str, str]] = []
        self._cache: Any = None
        self._cached_tokens: list[int] = []

    def clear(self) -> None:
        self._turns = []

    def answer(self, line: str, show: Callable[[str], None]) -> list[str]:
        """Shows the answer piece by piece. Returns notes on what was forgotten or cut short."""
        turns, prompt = self._fit([*self._turns, {"role": "user", "content": line}])
        notes = []
        if len(turns) <= len(self._turns):
            notes.append("The oldest turns no longer fit the context, and are forgotten.")
        text, pieces = TextStream(self._tokenizer), []

        def put(tokens: torch.Tensor) -> None:
            is_prompt = tokens.ndim == 2
            if not is_prompt and (token := int(tokens)) not in self._ends:
                pieces.append(text.add(token))
                show(pieces[-1])

        try:
            new = self._generate(prompt, SimpleNamespace(put=put, end=lambda: None))
            if new[-1] not in self._ends:
                notes.append(f"The answer was cut off after {len(new)} tokens.")
        except KeyboardInterrupt:
            notes.append("Stopped.")
        show(rest := text.finish())
        self._turns = [*turns, {"role": "assistant", "content": "".join(pieces) + rest}]
        return notes

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave room for an answer, and their tokens."""
        room = min(self._longest_answer, self._context // 4 + 1)
        for first in range(0, len(turns), 2):
            prompt = encode_chat(self._tokenizer, self._system + turns[first:])
            if len(prompt) + room <= self._context:
                break
        if len(prompt) >= self._context:
            raise Error(
                f"the prompt has {len(prompt)} tokens, and the context holds {self._context}"
            )
        return turns[first:], prompt

    def _generate(self, prompt: list[int], streamer: Any) -> list[int]:
        ids = torch.tensor([prompt], device=self._model.device)
        cache = self._take_cache(prompt)
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(self._longest_answer, self._context - len(prompt)),
            eos_token_id=self._ends or None,
            num_beams=1,
            use_cache=True,
            cache_implementation=None,
            return_dict_in_generate=True,
            streamer=streamer,
            **self._sampling,
            **({} if cache is None else {cache_name(type(self._model).forward): cache}),
        )
        tokens: list[int] = output.sequences[0].tolist()
        self._cache, self._cached_tokens = cache_in(output), tokens[:-1]
        return tokens[len(prompt) :]

    def _take_cache(self, prompt: list[int]) -> Any:
        """It is cut to what the prompt shares with it, since a template may rewrite past turns."""
        # An interrupted step may leave its layers at different lengths, so it is given up here.
        cache, self._cache = self._cache, None
        pairs = list(zip(self._cached_tokens, prompt[:-1], strict=False))
        shared = next((i for i, (old, new) in enumerate(pairs) if old != new), len(pairs))
        if cache is None or not shared:
            return None
        if surplus := len(self._cached_tokens) - shared:
            try:
                cache.crop(-surplus)
            except RuntimeError:  # a sliding window or a recurrent state cannot go back
                return None
        return cache
