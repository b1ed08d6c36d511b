"""What the dialects need of anything that turns requests into events."""

import threading
from abc import ABC, abstractmethod

from warmlm.errors import RequestError
from warmlm.inference.job import Job
from warmlm.inference.request import Request, Sink
from warmlm.inference.scheduler import Scheduler


class Generator(ABC):
    """`run` is the inference thread. The rest is for any thread."""

    def __init__(self, parallel: int) -> None:
        self.scheduler, self._wake = Scheduler(parallel), threading.Event()
        self._stopping = False

    @property
    def loaded(self) -> bool:
        return True

    def submit(self, request: Request, sink: Sink) -> Job:
        job = Job(request, sink, self._wake.set)
        self.scheduler.enqueue(job)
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
            jobs = self.scheduler.close()
            try:
                self._close()
            finally:
                for job in jobs:
                    job.fail(RequestError("the server is stopping", status=503))

    @abstractmethod
    def _turn(self) -> None:
        """Does some work, or waits for `_wake` if there is none."""

    def _close(self) -> None:  # noqa: B027
        pass
