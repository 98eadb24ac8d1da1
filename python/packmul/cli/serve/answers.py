"""Writes a job's pieces as OpenAI does: as one JSON object, or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from packmul.cli.serve.scheduler import Job, Piece


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


@dataclass
class Answer:
    job: Job
    pieces: asyncio.Queue[Piece]
    model: str
    prompt_tokens: int
    is_chat: bool

    async def whole(self) -> dict[str, Any]:
        pieces = [it async for it in self._pieces()]
        text = "".join(it.text for it in pieces)
        message = {"message": {"role": "assistant", "content": text}}
        choices = _choices(message if self.is_chat else {"text": text}, pieces[-1].finish_reason)
        return self._head("chat.completion") | choices | self._usage()

    async def events(self, *, with_usage: bool) -> AsyncIterator[str]:
        head = self._head("chat.completion.chunk") | ({"usage": None} if with_usage else {})
        if self.is_chat:
            yield _event(head | _choices({"delta": {"role": "assistant", "content": ""}}, None))
        try:
            async for it in self._pieces():
                content = {"delta": {"content": it.text}} if self.is_chat else {"text": it.text}
                yield _event(head | _choices(content, it.finish_reason))
        except ApiError as error:
            yield _event(error.body)
            return
        if with_usage:
            yield _event(head | {"choices": []} | self._usage())
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[Piece]:
        piece = Piece()
        while piece.finish_reason is None:
            if (piece := await self.pieces.get()).error is not None:
                raise ApiError(500, piece.error)
            yield piece

    def _head(self, chat_object: str) -> dict[str, Any]:
        return {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }

    def _usage(self) -> dict[str, Any]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.job.new_tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}


def _choices(content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
