"""The inference loop. Each step schedules one pass over the model, runs it, and emits what came of it."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from warmlm.chat.prompt import Prompter
from warmlm.errors import RequestError
from warmlm.inference.budget import Reservations
from warmlm.inference.engines.decode.admission import Admission
from warmlm.inference.engines.decode.cost_model import TimeShare
from warmlm.inference.engines.decode.parts import Resident
from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.events import PromptScores
from warmlm.inference.generator import Stepper
from warmlm.inference.job import Job, Sequence
from warmlm.inference.runners.base import Span
from warmlm.inference.sampling.sampler import Scores

log = logging.getLogger(__name__)

_KEEP_EVERY = 256  # tokens; copying a long sequence to the cache at once would pause the others


@dataclass
class Work:
    """One sequence's part in a pass."""

    sequence: Sequence
    span: Span
    prefill: bool = False
    draft: list[int] = field(default_factory=list)
    samples: bool = True  # a prefill chunk that stops short of the prompt's end does not
    draws: list[Any] = field(default_factory=list)  # one more than the draft has
    scores: list[Scores] = field(default_factory=list)  # of the draws
    prompt_scores: list[Scores] = field(default_factory=list)


@dataclass(frozen=True)
class Flight:
    """A pass that has been launched, and whose results we have not read."""

    works: list[Work]
    launched: list[Any]
    since: float


class Engine(Stepper):
    """It belongs to the inference thread. `wake` is called, from any thread, when there is more to do."""

    def __init__(
        self, resident: Resident, pool: int, scheduler: Scheduler, wake: Callable[[], None], prompter: Prompter
    ) -> None:
        self.runner, self.store, self.drafter = resident.runner, resident.store, resident.drafter
        self.scheduler, self._pacing = scheduler, resident.pacing
        self.sight, self._wake, self._share = resident.sight, wake, TimeShare()
        self._reservations = Reservations(resident.footprint, pool, scheduler.running)
        self._admission = Admission(
            self.runner, self.store, scheduler, self._reservations, prompter.vocabulary, prompter.maximum + 1, wake
        )
        self._flights: list[Flight] = []
        self._landed = 0.0
        self._chunk_budget = 0
        self.store.cache.held = lambda: [sequence.key for sequence in scheduler.running]

    def step(self) -> bool:
        return self._share.run(self._pass, self._look) if self.sight else self._pass()

    def catch_up(self) -> bool:
        return self.store.cache.catch_up()

    def figures(self) -> dict[str, int]:
        running = [sequence.reserved > 0 for sequence in list(self.scheduler.running)]
        return self.store.figures() | {
            "running": sum(running),
            "paused": len(running) - sum(running),
            "kv_reserved": self._reservations.nbytes,
            "kv_pool": self._reservations.pool,
            "images_encoded": self.sight.encoded if self.sight else 0,
        }

    def _look(self) -> bool:
        """A slice of the work on an image."""
        assert self.sight
        lacked = any(any(each.unseen()) for each in self.scheduler.running)
        if not (sequence := self.sight.first_waiting(self.scheduler.running)):
            return lacked  # they have what was kept now, and can go on
        try:
            return self.sight.step(sequence, self._wake)
        except Exception as error:
            self._fail([sequence.job], error)
            return True

    def _pass(self) -> bool:
        works: list[Work] = []
        try:
            self._drop_abandoned()
            self._admit()
            if self._flights and not self._can_run_ahead():
                self._land_all()
                return True
            if works := self._schedule():
                self._flights.append(self._launch(works))
            # On a GPU a plain decoding pass stays in flight, and we build the next while it runs.
            in_flight = self.runner.lazy and works and not any(work.prefill or work.draft for work in works)
            busy = bool(self._flights)
            while len(self._flights) > bool(in_flight):
                self._land()
            return busy
        except Exception as error:
            flying = [work.sequence for flight in self._flights for work in flight.works]
            self._flights.clear()
            suspects = flying + [work.sequence for work in works] or self.scheduler.running
            self._fail([sequence.job for sequence in suspects], error)
            return True

    def _admit(self) -> None:
        for job, choice in self.scheduler.admit(self.scheduler.running.__len__):
            try:
                if not job.ended:
                    self.scheduler.running.append(self._admission.sequence_for(job, choice))
            except Exception as error:
                self._fail([job], error)
        self._pause_if_crowded()
        waiting = [sequence for sequence in self.scheduler.running if not sequence.state]
        for sequence in sorted(waiting, key=lambda each: each.number):
            if not self._reservations.reserve(sequence):
                break
            try:
                if not sequence.job.ended and self._admission.start(sequence) and self.drafter:
                    sequence.draft = self.drafter.open(sequence)
            except Exception as error:
                self._fail([sequence.job], error)
        self._admission.fit_cache()

    def _pause_if_crowded(self) -> None:
        """A paused sequence goes on from what the cache still has of it, and says what it would have said."""
        while crowded := self._reservations.top_up():
            if self._flights:
                self._land_all()
            else:
                self._put_down(crowded)
                crowded.reserved, crowded.hit, crowded.caught_up, crowded.paused = 0, None, False, True

    def _schedule(self) -> list[Work]:
        decoding = [sequence for sequence in self.scheduler.running if sequence.decoding]
        self._chunk_budget = min(self.runner.max_rows, self._pacing.chunk_tokens(len(decoding)))
        chunks = self.scheduler.chunks(self._chunk_budget)
        drafts = [[] for _ in decoding] if self._flights else self._drafts(decoding)
        works = [self._decode(sequence, draft) for sequence, draft in zip(decoding, drafts, strict=True)]
        return works + [self._prefill(sequence, count) for sequence, count in chunks]

    def _decode(self, sequence: Sequence, draft: list[int]) -> Work:
        assert sequence.state
        if draft and sequence.sampler.constraint:
            draft = sequence.sampler.constraint.allowed_start(draft)
        tokens = sequence.tokens[sequence.computed :] + draft if sequence.ahead is None else sequence.ahead[None]
        return Work(sequence, Span(sequence.state, tokens, 1 + len(draft)), draft=draft)

    def _prefill(self, sequence: Sequence, count: int) -> Work:
        assert sequence.state
        end = sequence.computed + count
        samples = end == len(sequence.tokens)
        wanted = count if sequence.scoring else int(samples)
        span = Span(
            sequence.state,
            sequence.tokens[sequence.computed : end],
            wanted,
            sequence.embeddings(sequence.computed, end),
        )
        return Work(sequence, span, prefill=True, samples=samples)

    def _draft_lengths(self, decoding: list[Sequence]) -> list[int]:
        if not self.drafter:
            return [0] * len(decoding)
        chances = [
            # A recurrent model that has undone a draft catches up before it tries another.
            sequence.draft.chances()[: max(0, sequence.horizon - 1)]
            if sequence.draft and sequence.computed >= len(sequence.tokens) - 1
            else []
            for sequence in decoding
        ]
        return self._pacing.draft_lengths(chances, self.drafter.seconds)

    def _drafts(self, decoding: list[Sequence]) -> list[list[int]]:
        lengths = self._draft_lengths(decoding)
        asks = {each.draft: length for each, length in zip(decoding, lengths, strict=True) if each.draft and length}
        proposed = self.drafter.propose(asks) if self.drafter and asks else {}
        return [proposed.get(sequence.draft, []) if sequence.draft else [] for sequence in decoding]

    def _can_run_ahead(self) -> bool:
        started = [sequence for sequence in self.scheduler.running if sequence.state]
        blind = all(each.ahead is not None and each.horizon > 1 and not each.sampler.constraint for each in started)
        return blind and not any(self._draft_lengths(started))

    def _launch(self, works: list[Work]) -> Flight:
        since, spans = time.perf_counter(), [work.span for work in works]
        for work in works:
            work.sequence.mark = None if work.prefill else work.span.state.mark()
        outputs: list[Any] = []
        for work, logits in zip(works, self.runner.run(spans), strict=True):
            self._sample(work, logits)
            outputs += work.draws
            outputs += [part for each in work.scores + work.prompt_scores for part in (each.tokens, each.values)]
        return Flight(works, self.runner.launch(spans, outputs), since)

    def _sample(self, work: Work, logits: Any) -> None:
        """A draft is verified by drawing each of its places as if there were no draft, and comparing."""
        sequence, xp, top = work.sequence, self.runner.xp, work.sequence.job.request.top_logprobs
        rows = [logits.squeeze(0)] if len(logits) == 1 else list(logits)
        if work.prefill and sequence.scoring:
            following = sequence.tokens[sequence.computed - len(rows) + 1 : sequence.computed + 1]
            work.prompt_scores = [
                Scores.of(xp, row, token, top or 0) for row, token in zip(rows, following, strict=False)
            ]
        if not work.samples:
            return
        unsettled = [] if sequence.ahead is None else [sequence.ahead]
        for index, row in enumerate(rows[-1 - len(work.draft) :]):
            work.draws.append(sequence.sampler.draw(row, unsettled + work.draft[:index]))
            if top is not None:
                work.scores.append(Scores.of(xp, row, work.draws[-1], top))
            if not self.runner.lazy and work.draft[index : index + 1] != [work.draws[-1]]:
                break
        sequence.ahead = work.draws[0]

    def _land_all(self) -> None:
        while self._flights:
            self._land()

    def _land(self) -> None:
        flight = self._flights[0]
        self.runner.wait(flight.launched)
        seconds, self._landed = time.perf_counter() - max(flight.since, self._landed), time.perf_counter()
        rows = sum(len(work.span.tokens) for work in flight.works)
        if prefilled := sum(len(work.span.tokens) for work in flight.works if work.prefill):
            self._pacing.observe_chunk(rows, seconds, full=prefilled == self._chunk_budget)
        else:
            self._pacing.observe_step(rows, seconds)
        live = [work for work in flight.works if work.sequence.state]  # the others ended a pass ago
        for work in live:
            self._emit(work)
        for work in live:
            self._settle(work)
        del self._flights[0]

    def _emit(self, work: Work) -> None:
        sequence, job = work.sequence, work.sequence.job
        if work.prefill:
            job.note_prefill(len(work.span.tokens))
            sequence.prompt_scores += [scores.read() for scores in work.prompt_scores]
            if work.samples and sequence.scoring:
                job.sink(PromptScores(sequence.choice, tuple(sequence.prompt_scores)))
        if not work.samples or job.ended:
            return
        if sequence.ahead is work.draws[0]:
            sequence.ahead = None
        accepted = 0
        for index, draw in enumerate(work.draws[: sequence.limit - sequence.generated]):
            if sequence.sampler.constraint and (error := sequence.sampler.constraint.error):
                job.fail(error)
                job.cancel()
                return
            sequence.append(token := draw.item(), work.scores[index].read() if work.scores else None)
            accepted += work.draft[index : index + 1] == [token]
            if sequence.detector.finish or accepted == index:
                break
        if sequence.generated == sequence.limit:
            sequence.detector.end("length")
        if work.draft and sequence.draft:
            job.drafted, job.accepted = job.drafted + len(work.draft), job.accepted + accepted
            sequence.draft.verified(len(work.draft), accepted)
        if sequence.detector.finish:
            job.finish_choice()

    def _settle(self, work: Work) -> None:
        """Runs after the events are out, since it copies KV."""
        sequence, state = work.sequence, work.span.state
        if sequence.mark and (work.draft or sequence.detector.finish):
            state.rewind(len(sequence.tokens) - 1, sequence.mark)
        if sequence.detector.finish:
            self._retire(sequence)
            return
        checkpoint = work.prefill and state.length in sequence.checkpoints
        if checkpoint or state.length - sequence.kept >= _KEEP_EVERY:
            self.store.keep(sequence.key, state, snapshot=checkpoint)
            sequence.kept = state.length
            mx.clear_cache()
        if work.prefill and sequence.draft:
            sequence.draft.follow_prefill()

    def _retire(self, sequence: Sequence, *, keep: bool = True) -> None:
        self.scheduler.running.remove(sequence)
        self._put_down(sequence, keep=keep)

    def _put_down(self, sequence: Sequence, *, keep: bool = True) -> None:
        state, sequence.state = sequence.state, None
        draft, sequence.draft = sequence.draft, None
        if state and keep:
            self.store.release(sequence.key, state)
        elif state:
            self.store.discard(state)
        if draft:
            draft.close(keep=keep)

    def _drop_abandoned(self) -> None:
        jobs = self.scheduler.take_abandoned()
        if any(sequence.job.cancelled for sequence in self.scheduler.running):
            self._land_all()
            for sequence in [sequence for sequence in self.scheduler.running if sequence.job.cancelled]:
                jobs.append(sequence.job)
                self._retire(sequence)
        for job in jobs:
            job.abandon()

    def _fail(self, jobs: Iterable[Job], error: Exception) -> None:
        """Their unfinished KV is dropped, since we can't tell how much of it is right."""
        if not isinstance(error, RequestError):
            log.error("a step failed", exc_info=error)
        for job in jobs:
            job.crash(error)
        for sequence in [sequence for sequence in self.scheduler.running if sequence.job.ended]:
            self._retire(sequence, keep=False)

    def close(self) -> None:
        """Keeps the work of running sequences, and flushes the cache."""
        try:
            self._land_all()
            for sequence in list(self.scheduler.running):
                self._retire(sequence)
        finally:
            self.store.close()
            if self.drafter:
                self.drafter.close()
            if self.sight:
                self.sight.close()
