"""The routes of a language model."""

import asyncio
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from packmul import Error
from packmul.cli.run.text import TextStream, encode_chat, end_tokens
from packmul.cli.serve.answers import Answer, ApiError
from packmul.cli.serve.api import CHAT, COMPLETIONS, Api, mailbox
from packmul.cli.serve.bodies import ChatBody, CompletionBody
from packmul.cli.serve.sampling import sampler_for
from packmul.cli.serve.scheduler import Job, Piece, Scheduler

_Body = ChatBody | CompletionBody


class CompletionApi(Api):
    kind = "a language model"

    def __init__(
        self, scheduler: Scheduler, tokenizer: Any, name: str, context: int, key: str | None
    ) -> None:
        super().__init__(scheduler, name, context, key)
        self.routes = {
            CHAT: partial(self._complete, ChatBody),
            COMPLETIONS: partial(self._complete, CompletionBody),
        }
        self._tokenizer, self._context = tokenizer, context
        self._defaults = scheduler.model.generation_config
        self._end_tokens = end_tokens(scheduler.model, tokenizer)
        self._vocabulary = range(scheduler.model.config.get_text_config().vocab_size)
        # A first call may reset the tokenizer's padding, which is not safe beside other threads.
        tokenizer("")

    async def _complete(self, kind: type[_Body], request: Request) -> Response:
        body = kind.model_validate_json(await self._read(request))
        prompt = await asyncio.to_thread(self._encode, body)
        is_chat, pieces = isinstance(body, ChatBody), asyncio.Queue[Piece]()
        job = Job(
            prompt,
            self._answer_length(body, len(prompt)),
            self._end_tokens,
            sampler_for(body, self._defaults, len(prompt)),
            TextStream(self._tokenizer, body.stop, continues=() if is_chat else prompt),
            mailbox(pieces),
            body.stream,
        )
        self._submit(request, job)
        answer = Answer(job, pieces, self._name, len(prompt), is_chat)
        if not body.stream:
            return JSONResponse(await answer.whole())
        events = answer.events(with_usage=bool(body.stream_options.include_usage))
        return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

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
