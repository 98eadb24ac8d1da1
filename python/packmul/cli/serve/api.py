"""The routes of the server. All that is wrong with a request is found before it is queued."""

import asyncio
import time
from functools import partial
from secrets import compare_digest
from typing import Any

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from packmul import Error
from packmul.cli.run.text import TextStream, encode_chat, end_tokens
from packmul.cli.serve.answers import Answer, ApiError
from packmul.cli.serve.bodies import ChatBody, CompletionBody
from packmul.cli.serve.sampling import sampler_for
from packmul.cli.serve.scheduler import Job, Piece, Scheduler

# A token is about 4 bytes of English, and 12 of Chinese in JSON's escapes.
_BYTES_PER_TOKEN = 32
_BYTES_FOR_SETTINGS = 1 << 16

_Body = ChatBody | CompletionBody


class Api:
    def __init__(
        self, scheduler: Scheduler, tokenizer: Any, name: str, context: int, key: str | None
    ) -> None:
        self._scheduler, self._tokenizer, self._name = scheduler, tokenizer, name
        self._context, self._key, self._created = context, key, int(time.time())
        self._defaults = scheduler.model.generation_config
        self._end_tokens = end_tokens(scheduler.model, tokenizer)
        self._vocabulary = range(scheduler.model.config.get_text_config().vocab_size)
        #: The event loop holds its tasks only weakly.
        self._watchers: set[asyncio.Task[None]] = set()
        # A first call may reset the tokenizer's padding, which is not safe beside other threads.
        tokenizer("")

    def application(self) -> Starlette:
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, CompletionBody), methods=["POST"]),
        ]
        errors = ApiError, ClientDisconnect, Error, HTTPException, ValidationError
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refuse))

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "user"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _complete(self, kind: type[_Body], request: Request) -> Response:
        self._authorize(request)
        body = kind.model_validate_json(await self._read(request))
        prompt = await asyncio.to_thread(self._encode, body)
        is_chat, pieces = isinstance(body, ChatBody), asyncio.Queue[Piece]()
        loop = asyncio.get_running_loop()
        job = Job(
            prompt,
            self._answer_length(body, len(prompt)),
            self._end_tokens,
            sampler_for(body, self._defaults, len(prompt)),
            TextStream(self._tokenizer, body.stop, continues=() if is_chat else prompt),
            lambda piece: loop.call_soon_threadsafe(pieces.put_nowait, piece),
            body.stream,
        )
        if not self._scheduler.submit(job):
            raise ApiError(503, "too many requests are waiting; try again later")
        self._watchers.add(watcher := asyncio.create_task(_end_on_hang_up(request, job)))
        watcher.add_done_callback(self._watchers.discard)

        answer = Answer(job, pieces, self._name, len(prompt), is_chat)
        if not body.stream:
            return JSONResponse(await answer.whole())
        events = answer.events(with_usage=bool(body.stream_options.include_usage))
        return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    def _authorize(self, request: Request) -> None:
        if self._key is None:
            # Any page that the user visits could otherwise post to loopback.
            if "origin" in request.headers:
                raise ApiError(403, "only a server with an API key takes requests from web pages")
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not compare_digest(key.encode(), self._key.encode()):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def _read(self, request: Request) -> bytearray:
        most = _BYTES_FOR_SETTINGS + _BYTES_PER_TOKEN * self._context
        too_large = f"a request may have {most} bytes, for a context of {self._context} tokens"
        if int(request.headers.get("content-length", 0)) > most:
            raise ApiError(413, too_large)
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > most:
                raise ApiError(413, too_large)
        return data

    def _encode(self, body: _Body) -> list[int]:
        if isinstance(body, ChatBody):
            if not self._tokenizer.chat_template:
                raise Error("the model has no chat template; /v1/completions continues a text")
            tokens = encode_chat(self._tokenizer, [it.for_template() for it in body.messages])
        elif isinstance(body.prompt, str):
            tokens = self._tokenizer(body.prompt)["input_ids"]
        else:
            tokens = body.prompt
        if not tokens:
            raise Error("the prompt is empty")
        for token in (*tokens, *body.logit_bias):
            if token not in self._vocabulary:
                raise Error(f"token {token} is not among the model's {len(self._vocabulary)}")
        return tokens

    def _answer_length(self, body: _Body, prompt_tokens: int) -> int:
        wanted, room = body.max_completion_tokens or body.max_tokens, self._context - prompt_tokens
        if (wanted or 1) > room:
            message = (
                f"the prompt has {prompt_tokens} tokens and the answer needs {wanted or 1}, "
                f"but the context holds {self._context}"
            )
            raise ApiError(400, message, "context_length_exceeded")
        return wanted or room


async def _end_on_hang_up(request: Request, job: Job) -> None:
    """ASGI also reports a disconnect once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.end(Piece(error="the client hung up"))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the request"
        error = ApiError(400, f"{place}: {first['msg'].removeprefix('Value error, ')}")
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error))
    return JSONResponse(error.body, error.status)
