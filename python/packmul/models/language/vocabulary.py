"""A file's `tokenizer.ggml.*` keys, checked, with llama.cpp's defaults for those that it lacks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeVar

from packmul import Error

PREFIX = "tokenizer.ggml."
SPACE = "\u2581"
LONGEST_TOKEN = 4096

_T = TypeVar("_T")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# By `tokenizer.ggml.model`. "seperator" is the format's spelling.
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102, "mask": 103},
}
# A file names one end of text, so llama.cpp knows the others by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>"),
    *("<|ifm|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>"),
    *("_<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
# These end an answer only as control tokens: Qwen and Gemma have "</s>" as a piece of HTML.
_ENDS_AS_CONTROL = {
    *("</s>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>"),
    *("<fim-repo>", "<reponame>", "<|file_sep|>"),
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Vocabularies with one of these pairs end a message with <|end|>, and the answer goes on.
_LATER_ENDS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})
_MARKER = re.compile(r"\s*[<\[].+[>\]]\s*")


class Vocabulary:
    """Keys are given without their prefix. `size` bounds the ids of a file without tokens."""

    def __init__(self, metadata: Mapping[str, Any], size: int = 0) -> None:
        self.metadata = metadata
        self.model = self.get("model", "none")
        tokens = self.items("tokens", str)
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]
        self.size = len(tokens) or size

    def has(self, key: str) -> bool:
        return PREFIX + key in self.metadata

    def get(self, key: str, default: _T) -> _T:
        value = self.metadata.get(PREFIX + key, default)
        if not isinstance(value, type(default)):
            raise self.bad_key(key, f"must be a {type(default).__name__}, not {value!r:.60}")
        return value

    def items(self, key: str, *kinds: type) -> list[Any]:
        values: list[Any] = self.get(key, [])
        # An array has one type.
        if values and not isinstance(values[0], kinds):
            raise self.bad_key(key, f"must be a list of {kinds[0].__name__}")
        return values

    def bad_key(self, key: str, fault: str) -> Error:
        return Error(f"its key {PREFIX + key!r} {fault}")

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @cached_property
    def scores(self) -> list[float]:
        return self._for_each_token("scores", 0.0, int)

    @cached_property
    def types(self) -> list[int]:
        """As stored, but for the markers that old converters wrote as normal tokens."""
        types = self._for_each_token("token_type", int(TokenType.NORMAL))
        roles = (*_ENDING_ROLES, "bos", "unknown", "padding", "seperator", "mask")
        named = [index for role in roles if (index := self.token_id(role)) is not None]
        markers = [index for index in named if _MARKER.fullmatch(self.tokens[index])]
        for index in markers + self._ends_by_text():
            if types[index] != TokenType.UNKNOWN:
                types[index] = TokenType.CONTROL
        return types

    def token_id(self, role: str) -> int | None:
        """Files mark a token that they lack by an id outside the vocabulary."""
        found = [self.metadata.get(f"{PREFIX}{role}_token_id")]
        if role == "bos" and self.model == "bert":
            found.append(self.metadata.get(f"{PREFIX}cls_token_id"))
        found.append(_DEFAULT_IDS.get(self.model, {}).get(role))
        return next((int(it) for it in found if isinstance(it, int) and 0 <= it < self.size), None)

    def id_list(self, key: str) -> list[int]:
        return [index for index in self.items(key, int) if 0 <= index < self.size]

    def stops_in_llama_cpp(self) -> list[int]:
        named = [self.token_id(role) for role in _ENDING_ROLES] + self._ends_by_text()
        controls = (self.ids[text] for text in _ENDS_AS_CONTROL & self.ids.keys())
        named += sorted(index for index in controls if self.types[index] == TokenType.CONTROL)
        return [index for index in dict.fromkeys(named) if index is not None]

    def stops(self) -> list[int]:
        """The ids that end generation. The list's key is Ollama's, which `convert` writes too."""
        return list(dict.fromkeys(self.stops_in_llama_cpp() + self.id_list("eos_token_ids")))

    def check_tokens(self) -> None:
        """Refuses a list in which some id could not keep its text."""
        for index, token in enumerate(self.tokens):
            if (other := self.ids[token]) != index:
                raise self.bad_key("tokens", f"has {token!r:.60} twice, as {index} and {other}")
            if len(token) > LONGEST_TOKEN:
                raise self.bad_key("tokens", f"has one of over {LONGEST_TOKEN} characters")
        try:
            "".join(self.tokens).encode()
        except UnicodeError as error:
            raise self.bad_key("tokens", "has one that is not UTF-8") from error

    def _ends_by_text(self) -> list[int]:
        found = _ENDS & self.ids.keys()
        goes_on = any(pair <= found for pair in _LATER_ENDS)
        return sorted(self.ids[text] for text in found if not (goes_on and text == "<|end|>"))

    def _for_each_token(self, key: str, default: _T, *other_kinds: type) -> list[_T]:
        values = self.items(key, type(default), *other_kinds) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise self.bad_key(key, f"has {len(values)} values for {len(self.tokens)} tokens")
        return values[: len(self.tokens)]
