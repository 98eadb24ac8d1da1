"""Continuous batching: requests join and leave between steps, and share each decoding step.

A prompt runs in passes of its own, in chunks of a fixed size. A pass of up to 16 rows gives each
the bits that it gets alone, so an answer does not depend on what else the server is doing.
A request that runs alone speculates, as `generate` does.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from transformers import DynamicCache

from packmul._base.tensors import NativeMatrix
from packmul.cli.run.text import TextStream
from packmul.cli.serve.jobs import JobQueue, fail
from packmul.fusion.drafts import Drafts, may_draft, run_step
from packmul.fusion.sampler import Sampler
from packmul.fusion.steps import Steps

#: Running answers pause for a chunk, and smaller ones multiply less efficiently.
PROMPT_CHUNK = 256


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
    #: If not, the text comes in one piece, since each one wakes the thread for HTTP.
    is_streamed: bool
    unsent: str = ""
    new_tokens: int = 0
    cache: Any = None
    #: How many tokens of the prompt the cache has.
    read: int = 0
    #: They serve for as long as it runs alone.
    drafts: Drafts | None = None
    is_over: bool = False

    def advance(self, logits: NativeMatrix) -> None:
        (token,) = self.sampler.pick(logits, [self.tokens])
        self.tokens.append(token)
        self.new_tokens += 1
        is_end = token in self.end_tokens
        self.unsent += "" if is_end else self.text.add(token)
        if is_end or self.text.has_stopped or self.new_tokens == self.most_tokens:
            text = self.unsent + self.text.finish()
            self.end(Piece(text, "stop" if is_end or self.text.has_stopped else "length"))
        elif self.unsent and self.is_streamed:
            self.deliver(Piece(self.unsent))
            self.unsent = ""

    def end(self, last: Piece) -> None:
        self.is_over = True
        self.deliver(last)

    def fail(self, reason: str) -> None:
        self.end(Piece(error=reason))


class Scheduler(JobQueue[Job]):
    #: The jobs of the last decoding step, and what goes on from it.
    _batch: tuple[list[Job], Steps] | None = None

    def _remove(self, job: Job) -> None:
        super()._remove(job)
        job.cache = self._batch = None  # a slow client may hold on to the job

    def _step(self, running: list[Job]) -> None:
        tokens_read = 0
        for job in [it for it in running if not it.new_tokens]:
            if tokens_read >= PROMPT_CHUNK:
                break
            tokens_read += len(job.tokens) - job.read
            self._read_chunk(job)
            # Prompts take turns, so that a long one does not hold up a short one.
            with self._changed:
                self._jobs.remove(job)
                self._jobs.insert(len(running) - 1, job)
        if answering := [it for it in running if it.new_tokens and not it.is_over]:
            self._decode(answering, is_alone=len(running) == 1)

    def _read_chunk(self, job: Job) -> None:
        try:
            if job.cache is None:
                job.cache = DynamicCache(config=self.model.config)
            steps = Steps(self.model, [job.cache])
            steps.read(job.tokens[job.read : job.read + PROMPT_CHUNK])
            job.read += steps.fed
            if job.read == len(job.tokens):
                job.advance(steps.native_logits(0, 1))
        except Exception as error:
            fail([job], "generation", error)

    def _decode(self, jobs: list[Job], *, is_alone: bool) -> None:
        if self._batch is None or self._batch[0] != jobs:
            self._batch = jobs, Steps(self.model, [it.cache for it in jobs])
        steps, first = self._batch[1], jobs[0]
        if is_alone and first.drafts is None and may_draft():
            first.drafts = Drafts(first.sampler.prompt_length + first.most_tokens, first.sampler)

        def pick(first_row: int) -> bool:
            for row, job in enumerate(jobs, first_row):
                try:
                    job.advance(steps.native_logits(row, 1))
                except Exception as error:
                    fail([job], "generation", error)
            return not first.is_over

        try:
            drafts = first.drafts if is_alone else None
            run_step(steps, drafts, [it.tokens for it in jobs], pick, calls_back=False)
        except Exception as error:
            fail(jobs, "generation", error)
