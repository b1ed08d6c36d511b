"""Decides what goes into each forward pass: admission, chunked prefill, preemption and draft lengths.

It touches no tensor.
"""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from warmlm.errors import RequestError
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.kv_manager import KVManager
from warmlm.inference.engines.decode.sequence import Sequence, Status
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.job import Job
from warmlm.inference.job_queue import JobQueue
from warmlm.inference.request import GenerateRequest
from warmlm.models.vision.layout import whole_blocks_end

log = logging.getLogger("warmlm")


@dataclass(frozen=True)
class Batch:
    """One forward pass. Decoding and prefill share it, which is what continuous batching is."""

    decodes: dict[Sequence, int]  # how many tokens to draft for each
    prefills: dict[Sequence, int]  # how many prompt tokens to compute for each

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.decodes, *self.prefills]

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills)


@dataclass(frozen=True)
class BatchLimits:
    sequences: int  # that run at once
    scored_tokens: int  # prompt tokens in a pass that need logits, each of which is as long as the vocabulary


class Scheduler:
    """`sequences` is shared with the KV manager, and only the scheduler changes it."""

    def __init__(
        self,
        queue: JobQueue[GenerateRequest],
        sequences: list[Sequence],
        new_sequence: Callable[[Job[GenerateRequest], int], Sequence],
        kv: KVManager,
        costs: CostModel,
        drafter: Drafter,
        limits: BatchLimits,
    ) -> None:
        self.sequences = sequences
        self._queue = queue
        self._new_sequence = new_sequence
        self._kv = kv
        self._costs = costs
        self._drafter = drafter
        self._limits = limits

    def schedule(self, *, ahead: bool = False) -> Batch:
        """Choose the next batch. With `ahead`, the last one is still in flight, so nothing can be drafted."""
        self._drop_abandoned()
        self._admit()
        self._preempt_until_all_fit()
        self._start_waiting()
        decoding = self._with_status(Status.DECODING)
        draft_lengths = [0] * len(decoding) if ahead else self._draft_lengths(decoding)
        return Batch(dict(zip(decoding, draft_lengths, strict=True)), self._prefill_chunks(len(decoding)))

    def can_run_ahead(self) -> bool:
        """Tell whether the next pass can be built before the tokens of the one in flight are known."""
        running = [sequence for sequence in self.sequences if sequence.running]
        for sequence in running:
            if sequence.pending is None or sequence.horizon <= 1 or sequence.sampler.constraint:
                return False
        return self._all_fit() and not any(self._draft_lengths(running))

    def finish(self, sequence: Sequence, *, keep: bool = True) -> None:
        """Remove a sequence. With `keep`, its KV goes to the prefix cache."""
        self.sequences.remove(sequence)
        self._stop(sequence, Status.FINISHED, keep=keep)

    def fail(self, sequences: Iterable[Sequence], error: Exception) -> None:
        """End these sequences' jobs. Their KV is dropped, since there is no telling how much of it is right."""
        self._fail_jobs([sequence.job for sequence in sequences], error)

    def _fail_jobs(self, jobs: list[Job[GenerateRequest]], error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("a step failed", exc_info=error)
        for job in jobs:
            job.fail(error)
        for sequence in list(self.sequences):
            if sequence.job.ended:
                self.finish(sequence, keep=False)

    def _drop_abandoned(self) -> None:
        for sequence in list(self.sequences):
            if sequence.job.cancelled:
                self.finish(sequence)
                sequence.job.abandon()
        self._queue.drop_abandoned()

    def _admit(self) -> None:
        if len(self._queue):
            self._put_back_background_work()
        while len(self.sequences) < self._limits.sequences:
            admitted = self._queue.next_choice()
            if not admitted:
                break
            self._add(*admitted)
        if not self.sequences:
            job = self._queue.next_background()
            if job:
                self._add(job, 0)

    def _add(self, job: Job[GenerateRequest], choice: int) -> None:
        if job.ended:
            return
        try:
            self.sequences.append(self._new_sequence(job, choice))
        except Exception as error:
            self._fail_jobs([job], error)

    def _put_back_background_work(self) -> None:
        """Make way for a client. What was computed so far is cached, so the job goes on from there later."""
        for sequence in list(self.sequences):
            if sequence.job.background:
                self.finish(sequence)
                self._queue.add(sequence.job)

    def _preempt_until_all_fit(self) -> None:
        """Preempt the youngest sequences, so that the oldest can end. They resume later, with the same tokens."""
        while not self._all_fit():
            self._stop(self._memory_holders()[-1], Status.PREEMPTED, keep=True)

    def _all_fit(self) -> bool:
        return all(self._kv.reserve(sequence) for sequence in self._memory_holders())

    def _memory_holders(self) -> list[Sequence]:
        return _oldest_first(sequence for sequence in self.sequences if sequence.kv.reserved)

    def _start_waiting(self) -> None:
        for sequence in _oldest_first(self._with_status(Status.WAITING, Status.PREEMPTED)):
            if sequence.job.ended:
                continue
            try:
                if not self._kv.reserve(sequence):
                    self._kv.refuse_if_hopeless()
                    break
                if self._kv.start(sequence):
                    sequence.status = Status.PREFILLING
                    self._drafter.open(sequence)
            except Exception as error:
                self.fail([sequence], error)
        self._kv.update_budget()

    def _stop(self, sequence: Sequence, status: Status, *, keep: bool) -> None:
        was_running = sequence.running
        sequence.status = status
        sequence.pending = None
        self._kv.release(sequence, keep=keep)
        if was_running:
            self._drafter.release(sequence, keep=keep)

    def _draft_lengths(self, decoding: list[Sequence]) -> list[int]:
        return self._costs.draft_lengths([self._chances(sequence) for sequence in decoding], self._drafter.seconds)

    def _chances(self, sequence: Sequence) -> list[float]:
        # A recurrent model that has undone a draft catches up before it tries another.
        if sequence.computed < len(sequence.tokens) - 1:
            return []
        return self._drafter.chances(sequence)[: max(0, sequence.horizon - 1)]

    def _prefill_chunks(self, decoding: int) -> dict[Sequence, int]:
        """Share out a budget of prompt tokens. A sequence that gets some goes to the back of the line."""
        prefilling = self._with_status(Status.PREFILLING)
        if not prefilling:
            return {}
        budget = self._costs.chunk_tokens(decoding, background=prefilling[0].job.background)
        scored_budget = self._limits.scored_tokens
        chunks = {}
        for sequence in prefilling:
            count = min(budget, _next_pause(sequence) - sequence.computed)
            if sequence.scores_prompt:
                count = min(count, scored_budget)
                scored_budget -= count
            if count > 0:
                start = sequence.computed
                count = whole_blocks_end(sequence.prompt.images, start, start + count) - start
                chunks[sequence] = count
                budget -= count
                self.sequences.remove(sequence)
                self.sequences.append(sequence)
        return chunks

    def _with_status(self, *statuses: Status) -> list[Sequence]:
        return [sequence for sequence in self.sequences if sequence.status in statuses]


def _next_pause(sequence: Sequence) -> int:
    """Return where a prefill chunk must end: for a snapshot, at an image that is not encoded yet, or at the end."""
    pauses = [len(sequence.tokens)]
    snapshot_points = sequence.kv.snapshot_points
    pauses += snapshot_points[bisect_right(snapshot_points, sequence.computed) :]
    pauses += [max(placed.start, sequence.computed) for placed in sequence.images_to_encode()]
    return min(pauses)


def _oldest_first(sequences: Iterable[Sequence]) -> list[Sequence]:
    return sorted(sequences, key=lambda sequence: sequence.arrival)
