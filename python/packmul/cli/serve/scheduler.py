"""Continuous batching: requests join and leave between steps, and share each decoding step.

A prompt runs in passes of its own, in chunks of a fixed size. A pass of up to 16 rows gives each
the bits that it gets alone, so an answer does not depend on what else the server is doing.
"""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from threading import Condition
from typing import Any

import torch
from transformers import DynamicCache

from packmul._base.text import cause_of
from packmul.cli.run.text import TextStream
from packmul.cli.serve.sampling import Sampler
from packmul.fusion import batching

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
    #: The tokens that are not yet in the cache: the rest of the prompt, or the latest new one.
    unread: list[int]
    most_tokens: int
    end_tokens: Collection[int]
    sampler: Sampler
    text: TextStream
    #: It is called in the model's thread.
    deliver: Callable[[Piece], object]
    new_tokens: int = 0
    cache: Any = None
    #: Any thread may set this, and the job then leaves before the next step.
    is_over: bool = False

    def advance(self, logits: torch.Tensor) -> None:
        token = self.sampler.pick(logits)
        self.unread = [token]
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
                job.cache = None  # a slow client may hold on to the job
            self._changed.wait_for(lambda: self._jobs or not self._is_open)
            return self._is_open

    def _step(self) -> None:
        running = self._jobs[: self._parallel]
        tokens_read = 0
        for job in [it for it in running if not it.new_tokens]:
            if tokens_read >= PROMPT_CHUNK:
                break
            tokens_read += len(job.unread)
            self._pass([job])
            # Prompts take turns, so that a long one does not hold up a short one.
            with self._changed:
                self._jobs.remove(job)
                self._jobs.insert(len(running) - 1, job)
        if answering := [it for it in running if it.new_tokens and not it.is_over]:
            self._pass(answering)

    def _pass(self, jobs: list[Job]) -> None:
        try:
            for job in jobs:
                if job.cache is None:
                    job.cache = DynamicCache(config=self.model.config)
            requests = [(it.unread[:PROMPT_CHUNK], it.cache) for it in jobs]
            logits = batching.step(self.model, requests).float().cpu()
        except Exception as error:
            _fail(jobs, error)
            return
        for job, row in zip(jobs, logits, strict=True):
            job.unread = job.unread[PROMPT_CHUNK:]
            try:
                if not job.unread:
                    job.advance(row)
            except Exception as error:
                _fail([job], error)


def _fail(jobs: list[Job], error: Exception) -> None:
    """The server goes on, since the cause may be one request's, such as a lack of memory."""
    print(f"packmul: error: generation failed: {cause_of(error)}", file=sys.stderr)
    for job in jobs:
        job.end(Piece(error=f"generation failed: {cause_of(error)}"))
