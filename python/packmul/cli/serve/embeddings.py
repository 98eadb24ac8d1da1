"""The route of an embedding model."""

import asyncio
import base64
import copy
from math import inf
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from torch import Tensor
from torch.nn.functional import normalize

from packmul import Error
from packmul.cli.run.loading import chosen_context
from packmul.cli.serve.answers import ApiError
from packmul.cli.serve.api import BYTES_PER_TOKEN, EMBEDDINGS, Api, mailbox
from packmul.cli.serve.bodies import MOST_INPUTS, EmbeddingBody
from packmul.cli.serve.embedder import Embedder, EmbeddingJob

#: Of one request, as at OpenAI.
MOST_TOKENS = 300_000


class EmbeddingApi(Api):
    kind = "an embedding model"

    def __init__(self, embedder: Embedder, name: str, context: int | None, key: str | None) -> None:
        model, limit = embedder.model, embedder.model.max_seq_length
        self._context = chosen_context(context, None if limit == inf else limit)
        super().__init__(embedder, name, min(MOST_TOKENS, MOST_INPUTS * self._context), key)
        self.routes = {EMBEDDINGS: self._embed}
        self._size = model.encode("A trial.", show_progress_bar=False).shape[-1]
        self._normalizes = type(model[-1]).__name__ == "Normalize"
        self._prompt = model.prompts.get(model.default_prompt_name) or ""
        # The model's own truncates, and its settings are not safe to change beside other threads.
        self._tokenizer = copy.deepcopy(model.tokenizer)
        self._length("")

    async def _embed(self, request: Request) -> Response:
        body = EmbeddingBody.model_validate_json(await self._read(request))
        if (size := body.dimensions or self._size) > self._size:
            raise Error(f"dimensions is {size}, but the model's embeddings have {self._size}")
        lengths = await asyncio.to_thread(self._lengths, body.input)
        results = asyncio.Queue[Tensor | str]()
        self._submit(request, EmbeddingJob(body.input, lengths, mailbox(results)))
        if isinstance(rows := await results.get(), str):
            raise ApiError(500, rows)
        if size < self._size:
            rows = normalize(rows[:, :size]) if self._normalizes else rows[:, :size]
        data = [
            {"object": "embedding", "index": i, "embedding": _written(row, body.encoding_format)}
            for i, row in enumerate(rows)
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(lengths))
        return JSONResponse({"object": "list", "data": data, "model": self._name, "usage": usage})

    def _lengths(self, texts: list[str]) -> list[int]:
        lengths, total = [], 0
        for i, text in enumerate(texts):
            # To tokenize megabytes would take seconds.
            is_huge = len(text) > BYTES_PER_TOKEN * self._context
            if is_huge or (length := self._length(self._prompt + text)) > self._context:
                size = f"{len(text)} characters" if is_huge else f"{length} tokens"
                message = f"input {i} has {size}, but the context holds {self._context} tokens"
                raise ApiError(400, message, "context_length_exceeded")
            if (total := total + length) > MOST_TOKENS:
                message = f"the inputs of a request may have {MOST_TOKENS} tokens in all"
                raise ApiError(400, message, "max_tokens_per_request")
            lengths.append(length)
        return lengths

    def _length(self, text: str) -> int:
        """A static embedding has a bare tokenizer, which takes no `verbose`."""
        is_bare = not callable(self._tokenizer)
        options = {"add_special_tokens": False} if is_bare else {"verbose": False}
        return len(self._tokenizer.encode(text, **options))


def _written(row: Tensor, format: str | None) -> Any:
    if format != "base64":
        return row.tolist()
    return base64.b64encode(row.numpy().astype("<f4").tobytes()).decode()
