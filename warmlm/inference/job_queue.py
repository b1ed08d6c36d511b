"""The queue in which a loaded model's jobs wait for its engine."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Generic

from warmlm.errors import RequestError
from warmlm.inference.events import Sink
from warmlm.inference.job import Job, RequestT
from warmlm.inference.metrics import Metrics

QUEUE_LIMIT = 256  # requests that wait for one model
_BACKGROUND_LIMIT = 16  # past this the oldest is dropped, since nobody waits for it


class JobQueue(Generic[RequestT]):
    """Any thread may add a job. Only the inference thread takes them out."""

    def __init__(self, wake: Callable[[], None], metrics: Metrics, refuse_if_unwell: Callable[[], None]) -> None:
        self._wake = wake
        self._metrics = metrics
        self._refuse_if_unwell = refuse_if_unwell
        self._lock = threading.Lock()
        self._closed = False
        self._jobs: deque[Job[RequestT]] = deque()
        self._background: deque[Job[RequestT]] = deque(maxlen=_BACKGROUND_LIMIT)

    def __len__(self) -> int:
        return len(self._jobs)

    def submit(self, request: RequestT, sink: Sink, *, model_name: str = "", background: bool = False) -> Job[RequestT]:
        self._refuse_if_unwell()
        job = Job(request, sink, self._wake, self._metrics, model_name=model_name, background=background)
        self.add(job)
        self._wake()
        return job

    def add(self, job: Job[RequestT]) -> None:
        with self._lock:
            if self._closed:
                raise RequestError("the model is not running", status=503)
            if job.background:
                self._background.append(job)
            elif len(self._jobs) < QUEUE_LIMIT:
                self._jobs.append(job)
            else:
                raise RequestError(f"{QUEUE_LIMIT} requests are waiting already; try again shortly", status=503)

    def next_choice(self) -> tuple[Job[RequestT], int] | None:
        """Take the next job and the number of its next choice. Jobs take turns, so a large `n` starves nobody."""
        with self._lock:
            if not self._jobs:
                return None
            job = self._jobs.popleft()
            choice = job.admitted_choices
            job.admitted_choices += 1
            if job.admitted_choices < job.request.choices:
                self._jobs.append(job)
            return job, choice

    def next_background(self) -> Job[RequestT] | None:
        with self._lock:
            while self._background:
                job = self._background.popleft()
                if not job.cancelled:
                    return job
            return None

    def drop_abandoned(self) -> None:
        """End the waiting jobs that were cancelled, and forget those that have failed."""
        if not self._jobs:
            return
        with self._lock:
            abandoned = [job for job in self._jobs if job.cancelled or job.ended]
            for job in abandoned:
                self._jobs.remove(job)
        for job in abandoned:
            job.abandon()

    def fail_all(self, error: RequestError) -> None:
        for job in self._take_all():
            job.fail(error)

    def close(self) -> None:
        """Refuse new jobs, and end those that wait."""
        self._closed = True
        for job in self._take_all():
            job.abandon()

    def _take_all(self) -> list[Job[RequestT]]:
        with self._lock:
            jobs = list(self._jobs)
            self._jobs.clear()
            self._background.clear()
        return jobs
