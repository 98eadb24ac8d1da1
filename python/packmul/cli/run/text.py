"""Turns messages into tokens, and an answer's tokens into text as they come."""

from collections.abc import Mapping, Sequence
from typing import Any

from packmul import Error


def check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise Error("the prompt is empty")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise Error("the prompt is not valid UTF-8") from None


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """The tokens of the messages, and of the start of the assistant's turn."""
    try:
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    except Exception as error:
        raise Error(f"the model's chat template fails: {error}") from error
    if not chat["input_ids"]:
        raise Error("the tokenizer made no tokens of the prompt")
    return list(chat["input_ids"])


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """A fine-tune often names the end of a turn only in its tokenizer."""
    stated = model.generation_config.eos_token_id
    tokens = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return [it for it in tokens if it is not None]


class TextStream:
    """An answer's text. It holds back half a character, and what may become a stop string."""

    def __init__(
        self, tokenizer: Any, stops: Sequence[str] = (), continues: Sequence[int] = ()
    ) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # A token's text may depend on the one before, so the last that were decoded stay.
        self._decoded, self._pending = list(continues), list[int]()
        self._held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._decoded, self._pending = self._pending, []
        text = self._before_stop(self._held + text)
        end = len(text) if self.has_stopped else self._start_of_possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def finish(self) -> str:
        """All that was held back."""
        return self._before_stop(self._held + self._pending_text())

    def _pending_text(self) -> str:
        before, after = self._tokenizer.batch_decode(
            [self._decoded, self._decoded + self._pending],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        return str(after[len(before) :])

    def _before_stop(self, text: str) -> str:
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped |= bool(starts)
        return text[: min(starts, default=len(text))]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (i for i in range(len(text)) for it in self._stops if it.startswith(text[i:]))
        return next(starts, len(text))
