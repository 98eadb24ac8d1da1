"""Turns a prompt into tokens and prints the model's answer as it comes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from packmul import Error
from packmul._base.text import printable
from packmul.bench import language
from packmul.models.hub import import_transformers


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    new_tokens: int
    tokens_per_second: float | None
    """After the first token, which waits for the prompt."""

    def summary(self) -> str:
        speed = "" if self.tokens_per_second is None else f", {self.tokens_per_second:.1f} a second"
        return f"Tokens: {self.prompt_tokens} in the prompt, {self.new_tokens} new{speed}."


def default_prompt(tokenizer: Any) -> str:
    return "What is gravity?" if tokenizer.chat_template else "The history of computing began"


def encode_prompt(tokenizer: Any, prompt: str) -> torch.Tensor:
    """The prompt's tokens, as a user's turn where the model has a chat template."""
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        try:
            encoded = tokenizer.apply_chat_template(
                turn, add_generation_prompt=True, return_dict=True
            )
        except Exception as error:
            raise Error(f"the model's chat template fails: {error}") from error
    else:
        encoded = tokenizer(prompt)
    if not encoded["input_ids"]:
        raise Error("the tokenizer made no tokens of the prompt")
    return torch.tensor([encoded["input_ids"]])


def answer_length(config: Any, prompt: torch.Tensor, wanted: int) -> int:
    """How many new tokens fit after the prompt."""
    length, context = prompt.shape[1], language.context_length(config)
    if context is None:
        return wanted
    if length >= context:
        raise Error(f"the prompt has {length} tokens, and the model's context holds {context}")
    return min(wanted, context - length)


def generate(
    model: Any, tokenizer: Any, prompt: torch.Tensor, max_new_tokens: int, *, printing: bool
) -> Answer:
    """The greedy answer. With `printing`, it also goes to stdout word by word."""
    pieces = []

    def take_piece(text: str, stream_end: bool = False) -> None:
        pieces.append(text)
        if printing:
            print(printable(text), end="\n" if stream_end else "", flush=True)

    streamer = import_transformers().TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    streamer.on_finalized_text = take_piece
    count, speed = language.generate(model, prompt, streamer, max_new_tokens=max_new_tokens)
    return Answer("".join(pieces), prompt.shape[1], count, speed.generation or None)
