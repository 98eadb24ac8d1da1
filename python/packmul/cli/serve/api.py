"""What all routes share. All that is wrong with a request is found before it is queued."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from secrets import compare_digest
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from packmul import Error
from packmul.cli.serve.answers import ApiError
from packmul.cli.serve.jobs import Failable, JobQueue

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
# A token is about 4 bytes of English, and 12 of Chinese in JSON's escapes.
BYTES_PER_TOKEN = 32
_BYTES_FOR_SETTINGS = 1 << 16

Result = TypeVar("Result")


class Api:
    #: What the model is, and what answers each route that it has.
    kind: str
    routes: dict[str, Callable[[Request], Awaitable[Response]]]

    def __init__(self, queue: JobQueue[Any], name: str, most_tokens: int, key: str | None) -> None:
        self.queue, self._name, self._most_tokens = queue, name, most_tokens
        self._key, self._created = key, int(time.time())
        #: The event loop holds its tasks only weakly.
        self._watchers: set[asyncio.Task[None]] = set()

    def application(self) -> Starlette:
        routes = [Route("/v1/models", self._models)]
        for path in CHAT, COMPLETIONS, EMBEDDINGS:
            routes.append(Route(path, partial(self._post, path), methods=["POST"]))
        errors = ApiError, ClientDisconnect, Error, HTTPException, ValidationError
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _refuse))

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "user"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _post(self, path: str, request: Request) -> Response:
        self._authorize(request)
        if path not in self.routes:
            served = " and ".join(self.routes)
            raise ApiError(404, f"POST {path}: {self._name} is {self.kind}, which answers {served}")
        return await self.routes[path](request)

    def _submit(self, request: Request, job: Failable) -> None:
        if not self.queue.submit(job):
            raise ApiError(503, "too many requests are waiting; try again later")
        self._watchers.add(watcher := asyncio.create_task(_end_on_hang_up(request, job)))
        watcher.add_done_callback(self._watchers.discard)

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
        most = _BYTES_FOR_SETTINGS + BYTES_PER_TOKEN * self._most_tokens
        too_large = f"a request may have {most} bytes, for at most {self._most_tokens} tokens"
        if int(request.headers.get("content-length", 0)) > most:
            raise ApiError(413, too_large)
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > most:
                raise ApiError(413, too_large)
        return data


def mailbox(queue: asyncio.Queue[Result]) -> Callable[[Result], object]:
    """Lets another thread put things in a queue of the running event loop."""
    loop = asyncio.get_running_loop()
    return lambda it: loop.call_soon_threadsafe(queue.put_nowait, it)


async def _end_on_hang_up(request: Request, job: Failable) -> None:
    """ASGI also reports a disconnect once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.fail("the client hung up")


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
