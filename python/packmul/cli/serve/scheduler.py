"""Continuous batching: requests join and leave between steps, and share each decoding step.

A prompt runs in passes of its own, in chunks of a fixed size. A pass of up to 16 rows gives each
the bits that it gets alone, so an answer does not depend on what else the server is doing.
A request that runs alone speculates, as `generate` does.
"""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from threading import Condition
from typing import Any

import torch
from transformers import DynamicCache

from packmul._base.tensors import NativeMatrix, native_matrix
from packmul._base.text import cause_of
from packmul.cli.run.text import TextStream
from packmul.fusion import batching
from packmul.fusion.drafts import Drafts, may_draft, run_step
from packmul.fusion.sampler import Sampler
from packmul.fusion.steps import Steps

#: Running answers pause for a chunk, and smaller ones multiply less efficiently.
PROMPT_CHUNK = 256
MOST_WAITING = 256


@dataclass(frozen=True)
class Piece:
    """Of an answer. The last one has a finish reason, or an error."""

    text: str = ""
    finish_reason: str | None = None
    error: str | None = None


@dataclass(eq=False)
class Job:
    #: The prompt, and the answer so far.
    tokens: list[int]
    most_tokens: int
    end_tokens: Collection[int]
    sampler: Sampler
    text: TextStream
    #: It is called in the model's thread.
    deliver: Callable[[Piece], object]
    new_tokens: int = 0
    cache: Any = None
    #: How many of the tokens the cache has.
    read: int = 0
    #: For as long as it runs alone.
    steps: Steps | None = None
    drafts: Drafts | None = None
    #: Any thread may set this, and the job then leaves before the next step.
    is_over: bool = False

    def advance(self, logits: NativeMatrix) -> None:
        (token,) = self.sampler.pick(logits, [self.tokens])
        self.read = len(self.tokens)
        self.tokens.append(token)
        self.new_tokens += 1
        is_end = token in self.end_tokens
        text = "" if is_end else self.text.add(token)
        if is_end or self.text.has_stopped or self.new_tokens == self.most_tokens:
            text += self.text.finish()
            self.end(Piece(text, "stop" if is_end or self.text.has_stopped else "length"))
        elif text:
            self.deliver(Piece(text))

    def end(self, last: Piece) -> None:
        self.is_over = True
        self.deliver(last)


class Scheduler:
    def __init__(self, model: Any, parallel: int) -> None:
        self.model, self._parallel = model, parallel
        self._changed = Condition()
        #: The first `parallel` of them run.
        self._jobs: list[Job] = []
        self._is_open = True

    def submit(self, job: Job) -> bool:
        """False if there is no room for it to wait."""
        with self._changed:
            if not self._is_open or len(self._jobs) >= self._parallel + MOST_WAITING:
                return False
            self._jobs.append(job)
            self._changed.notify()
            return True

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()

    @torch.no_grad()
    def run(self) -> None:
        """Computes in the calling thread, until `close` or an interrupt."""
        try:
            while self._wait_for_jobs():
                self._step()
        finally:
            self.close()
            for job in self._jobs:
                job.end(Piece(error="the server is shutting down"))

    def _wait_for_jobs(self) -> bool:
        with self._changed:
            for job in [it for it in self._jobs if it.is_over]:
                self._jobs.remove(job)
                job.cache = job.steps = None  # a slow client may hold on to the job
            self._changed.wait_for(lambda: self._jobs or not self._is_open)
            return self._is_open

    def _step(self) -> None:
        running = self._jobs[: self._parallel]
        tokens_read = 0
        for job in [it for it in running if not it.new_tokens]:
            if tokens_read >= PROMPT_CHUNK:
                break
            tokens_read += len(job.tokens) - job.read
            self._pass([job])
            # Prompts take turns, so that a long one does not hold up a short one.
            with self._changed:
                self._jobs.remove(job)
                self._jobs.insert(len(running) - 1, job)
        answering = [it for it in running if it.new_tokens and not it.is_over]
        if len(answering) == len(running) == 1:
            self._pass_alone(answering[0])
        elif answering:
            self._pass(answering)

    def _pass_alone(self, job: Job) -> None:
        if job.steps is None and not batching.shared_programs(self.model, [job.cache]):
            self._pass([job])
            return
        steps = job.steps = job.steps or Steps(
            self.model, job.cache, torch.tensor([[job.read]]), None
        )
        if job.drafts is None and may_draft():
            job.drafts = Drafts(job.sampler.prompt_length + job.most_tokens, job.sampler)

        def pick(row: int) -> bool:
            job.advance(steps.native_logits(row, 1))
            return not job.is_over

        try:
            run_step(steps, job.drafts, [job.tokens], pick, calls_back=False)
        except Exception as error:
            _fail([job], error)

    def _pass(self, jobs: list[Job]) -> None:
        try:
            for job in jobs:
                job.steps = None
                if job.cache is None:
                    job.cache = DynamicCache(config=self.model.config)
            requests = [(it.tokens[it.read : it.read + PROMPT_CHUNK], it.cache) for it in jobs]
            logits = batching.step(self.model, requests).float().cpu()
        except Exception as error:
            _fail(jobs, error)
            return
        for job, row in zip(jobs, logits.split(1), strict=True):
            job.read += PROMPT_CHUNK
            try:
                if job.read >= len(job.tokens):
                    job.advance(native_matrix(row))
            except Exception as error:
                _fail([job], error)


def _fail(jobs: list[Job], error: Exception) -> None:
    """The server goes on, since the cause may be one request's, such as a lack of memory."""
    print(f"packmul: error: generation failed: {cause_of(error)}", file=sys.stderr)
    for job in jobs:
        job.end(Piece(error=f"generation failed: {cause_of(error)}"))
