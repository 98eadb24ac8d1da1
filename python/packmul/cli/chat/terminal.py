"""Reads the lines of `packmul chat` and prints the answers."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

import torch

from packmul import Error
from packmul._base.text import one_line, printable
from packmul.cli.chat.conversation import Conversation
from packmul.cli.run.loading import open_model
from packmul.cli.run.text import check_prompt


def run_chat(arguments: argparse.Namespace) -> None:
    with open_model(arguments, decoder_only=True) as source:
        if not source.tokenizer.chat_template:
            raise Error(f"{source.name!r} has no chat template; packmul run continues a text")
        context = source.context(arguments.context)
        conversation = Conversation(source.load(), source.tokenizer, context, arguments)
        if arguments.seed is not None:
            torch.manual_seed(arguments.seed)
        for line in _lines():
            if line == "/clear":
                conversation.clear()
                continue
            try:
                check_prompt(line)
                notes = conversation.answer(line, _show)
            except Error as error:
                if not sys.stdin.isatty():
                    raise
                notes = [f"Not answered: {one_line(str(error))}."]
            print(flush=True)
            for note in notes:
                print(f"({note})", file=sys.stderr)


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and a history
        print("/clear forgets the conversation, Ctrl-C stops an answer, Ctrl-D leaves.")
    with suppress(EOFError):
        while (line := input("\n> " if is_typed else "").strip()) != "/exit":
            if line:
                yield line
    if is_typed:
        print()
