"""Decides who runs, and how much prefill goes into a step. It touches no tensor."""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator

from warmlm.cache.tree import shared_length
from warmlm.errors import RequestError
from warmlm.inference.job import Job, Sequence

QUEUE_LIMIT = 256  # requests that wait for a place
_SCORED_CHUNK = 64  # each of its tokens has a whole row of logits


class Scheduler:
    def __init__(self, parallel: int) -> None:
        self._parallel = parallel
        self._lock = threading.Lock()  # for `waiting`, which other threads add to
        self._closed = False
        self.waiting: deque[Job] = deque()
        self.running: list[Sequence] = []

    def enqueue(self, job: Job) -> None:
        with self._lock:
            if self._closed:
                raise RequestError("the model is not running", status=503)
            if len(self.waiting) >= QUEUE_LIMIT:
                raise RequestError(f"{QUEUE_LIMIT} requests are waiting already; try again shortly", status=503)
            self.waiting.append(job)

    def close(self) -> list[Job]:
        """Refuses new jobs, and returns all that have not ended."""
        with self._lock:
            self._closed = True
            return [*self.waiting, *(sequence.job for sequence in self.running)]

    def take_abandoned(self) -> list[Job]:
        with self._lock:
            abandoned = [job for job in self.waiting if job.cancelled or job.ended]
            for job in abandoned:
                self.waiting.remove(job)
        return abandoned

    def fail_waiting(self, error: RequestError) -> None:
        for job in list(self.waiting):
            job.fail(error)
        self.take_abandoned()

    def admit(self, taken: Callable[[], int]) -> Iterator[tuple[Job, int]]:
        """Jobs and their next choices, until all places are `taken`. They take turns, so a large `n` starves nobody."""
        while self.waiting and taken() < self._parallel:
            with self._lock:
                job = self.waiting.popleft()
                job.admitted += 1
                if job.admitted < job.choices:
                    self.waiting.append(job)
            yield job, job.admitted - 1

    def leader_of(self, sequence: Sequence) -> tuple[Sequence | None, int]:
        """The started sequence that shares most of this one's prompt, and how many tokens that is."""
        wanted = sequence.key[:-1]
        started = [other for other in self.running if other.state or other.hit]
        shares = ((other, shared_length(other.key[:-1], wanted)) for other in started)
        return max(shares, key=lambda pair: pair[1], default=(None, 0))

    def chunks(self, budget: int) -> list[tuple[Sequence, int]]:
        """Shares out `budget` prompt tokens. Whoever is served goes to the back, so short prompts get through."""
        chunks = []
        for sequence in [sequence for sequence in self.running if sequence.prefilling]:
            ahead = sequence.checkpoints[bisect_right(sequence.checkpoints, sequence.computed) :]
            count = min(budget, (ahead[0] if ahead else len(sequence.tokens)) - sequence.computed)
            if unseen := next(sequence.unseen(), None):
                count = min(count, max(0, unseen.start - sequence.computed))
            if sequence.scoring:
                count = min(count, _SCORED_CHUNK)
            if count:
                chunks.append((sequence, count))
                budget -= count
                self.running.remove(sequence)
                self.running.append(sequence)
        return chunks
