"""What the dialects need of anything that turns requests into events, and what the inference thread runs."""

import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from warmlm.errors import RequestError
from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.events import Sink
from warmlm.inference.job import Job
from warmlm.inference.metrics import Metrics
from warmlm.inference.request import EmbedRequest, Request

STUCK_SECONDS = 120.0  # a step is sized to take about one


@dataclass(frozen=True)
class Problem:
    """Why requests can't be served for now."""

    status: str  # as /health gives it
    reason: str
    worker: str | None = None


class Stepper(ABC):
    """A loaded model with its way of serving a queue. It belongs to the inference thread, but for the last two."""

    @abstractmethod
    def step(self) -> bool:
        """Works for a short while. False if there was nothing to do."""

    @abstractmethod
    def close(self) -> None: ...

    def catch_up(self) -> bool:
        """Does chores, when idle. True if more are to come."""
        return False

    def figures(self) -> dict[str, int]:
        """For /metrics."""
        return {}

    @property
    def problem(self) -> Problem | None:
        return None


class Generator(ABC):
    """`run` is the inference thread. The rest is for any thread."""

    def __init__(self, parallel: int) -> None:
        self.scheduler, self.embedding_queue = Scheduler(parallel), Scheduler(1)
        self.metrics, self._wake = Metrics(), threading.Event()
        self._stopping = False
        self._step_began: float | None = None

    @property
    def loaded(self) -> bool:
        return True

    @property
    def problem(self) -> Problem | None:
        began = self._step_began
        if began is not None and (seconds := time.monotonic() - began) > STUCK_SECONDS:
            return Problem("stuck", f"one step of the model has run for {seconds:.0f} s")
        return None

    def figures(self) -> dict[str, int]:
        return {
            "waiting": len(self.scheduler.waiting) + len(self.embedding_queue.waiting),
            "generated": self.metrics.generated,
        }

    def submit(self, request: Request, sink: Sink) -> Job:
        if (problem := self.problem) and not (isinstance(request, EmbedRequest) and problem.worker):
            raise RequestError(problem.reason, status=503)
        job = Job(request, sink, self._wake.set, self.metrics)
        (self.embedding_queue if isinstance(request, EmbedRequest) else self.scheduler).enqueue(job)
        self._wake.set()
        return job

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self) -> None:
        try:
            while not self._stopping:
                self._wake.clear()
                self._turn()
        finally:
            jobs = self.scheduler.close() + self.embedding_queue.close()
            try:
                self._close()
            finally:
                for job in jobs:
                    job.abandon()

    @abstractmethod
    def _turn(self) -> None:
        """Does some work, or waits for `_wake` if there is none."""

    def _close(self) -> None:  # noqa: B027
        pass
