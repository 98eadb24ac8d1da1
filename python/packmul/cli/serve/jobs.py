"""The queue between the thread for HTTP and the model's thread."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from threading import Condition
from typing import Any, Generic, Protocol, TypeVar

import torch

from packmul._base.text import cause_of

MOST_WAITING = 256


class Failable(Protocol):
    #: Any thread may set this, and the job then leaves before the next step.
    is_over: bool

    def fail(self, reason: str) -> None: ...


Kind = TypeVar("Kind", bound=Failable)


class JobQueue(ABC, Generic[Kind]):
    def __init__(self, model: Any, parallel: int) -> None:
        self.model, self._parallel = model, parallel
        self._changed = Condition()
        #: The first `parallel` of them run.
        self._jobs: list[Kind] = []
        self._is_open = True

    def submit(self, job: Kind) -> bool:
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
                self._step(self._jobs[: self._parallel])
        finally:
            self.close()
            for job in self._jobs:
                job.fail("the server is shutting down")

    def _wait_for_jobs(self) -> bool:
        with self._changed:
            for job in [it for it in self._jobs if it.is_over]:
                self._remove(job)
            self._changed.wait_for(lambda: self._jobs or not self._is_open)
            return self._is_open

    def _remove(self, job: Kind) -> None:
        self._jobs.remove(job)

    @abstractmethod
    def _step(self, running: list[Kind]) -> None: ...


def fail(jobs: Iterable[Failable], work: str, error: Exception) -> None:
    """The server goes on, since the cause may be one request's, such as a lack of memory."""
    print(f"packmul: error: {work} failed: {cause_of(error)}", file=sys.stderr)
    for job in jobs:
        job.fail(f"{work} failed: {cause_of(error)}")
