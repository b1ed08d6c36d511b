"""The decode engine. Each step schedules a batch, runs it, and commits its tokens and KV."""

import logging
import time

import mlx.core as mx
import numpy as np

from warmlm.chat.prompts.prompter import Prompter
from warmlm.errors import RequestError
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.engines.decode.admission import SequenceFactory
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.executor import Executor, InFlight, Output
from warmlm.inference.engines.decode.kv_manager import KVManager
from warmlm.inference.engines.decode.parts import DecodeParts
from warmlm.inference.engines.decode.scheduler import BatchLimits, Scheduler
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import IdleTime, Verdict
from warmlm.inference.events import PromptScores
from warmlm.inference.request import GenerateRequest
from warmlm.inference.runners.base import WeightsLost
from warmlm.inference.sampling.scores import scored_rows
from warmlm.inference.time_share import TimeShare
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_LONGEST_IDLE_WORK = 0.05  # seconds, before it looks for requests


class DecodeEngine(Engine):
    def __init__(self, parts: DecodeParts, context: EngineContext[GenerateRequest], prompter: Prompter) -> None:
        self.runner = parts.runner
        self.store = parts.store
        self._parts = parts
        self._drafter = parts.drafter
        self._images = parts.images
        self._context = context
        self._context_length = prompter.maximum + 1
        large_chunks = parts.on_gpu or context.memory.experts is not None
        self._costs = CostModel(parts.step_seconds, parts.runner.max_rows, large_chunks=large_chunks)
        self._drafter.start(self._costs)
        self._executor = Executor(parts.runner, parts.drafter)

        sequences: list[Sequence] = []
        self._kv = KVManager(parts, context, sequences)
        new_sequence = SequenceFactory(parts, prompter.vocabulary, self._context_length)
        limits = BatchLimits(context.settings.parallel, scored_rows(parts.runner.width))
        self.scheduler = Scheduler(context.queue, sequences, new_sequence, self._kv, self._costs, parts.drafter, limits)

        self._in_flight: InFlight | None = None
        self._committed_at = 0.0
        self._served_at = 0.0
        self._time_share = TimeShare()

    @property
    def busy(self) -> bool:
        return any(not sequence.job.background for sequence in self.scheduler.sequences)

    def step(self) -> bool:
        return self._step_for_clients() or self._use_idle_time()

    def _step_for_clients(self) -> bool:
        if self._images:
            return self._time_share.step({"text": self._step_safely, "images": self._encode_images})
        return self._step_safely()

    def _step(self) -> bool:
        """Advance the running sequences by one forward pass. Return False when there is nothing to do."""
        if self._in_flight and not self.scheduler.can_run_ahead():
            self._commit_in_flight()
            return True
        batch = self.scheduler.schedule(ahead=self._in_flight is not None)
        launched = self._executor.run(batch) if batch else None
        self._commit_in_flight()
        self._in_flight = launched
        # On a GPU a plain decoding batch stays in flight, and the next is built while it runs.
        if launched and not (self.runner.lazy and launched.only_decodes and not self._drafter.reads_logits):
            self._commit_in_flight()
        return bool(batch)

    def _step_safely(self) -> bool:
        """Take a step. An exception fails the sequences that were running, and those that wait go on."""
        try:
            return self._step()
        except Exception as error:
            if isinstance(error, WeightsLost):
                self._context.ask_reload()  # before any client hears of it, so that a retry waits for the new load
                log.error("%s", error)
                error = RequestError(str(error), status=500)
            self._in_flight = None
            sequences = self.scheduler.sequences
            self.scheduler.fail([each for each in sequences if each.running] or sequences, error)
            return True

    def _commit_in_flight(self) -> None:
        """Wait for the batch in flight, send its tokens to the clients, and settle each sequence's KV."""
        batch = self._in_flight
        if not batch:
            return
        self.runner.wait(batch.launched)
        self._measure(batch)
        self.store.poll()
        # A batch that was built ahead may hold sequences that the batch before it ended.
        for output in batch.outputs:
            try:
                if output.sequence.running:
                    self._commit_tokens(output)
            except Exception as error:  # in one reply's logits, grammar or parser, so the others go on
                self.scheduler.fail([output.sequence], error)
        for output in batch.outputs:  # after all the events are out, since this copies KV
            if output.sequence.running:
                self._commit_kv(output)
        if not any(output.is_prefill for output in batch.outputs):
            self._drafter.end_step(len(batch.outputs), batch.build_seconds)
        self._in_flight = None

    def _measure(self, batch: InFlight) -> None:
        now = time.perf_counter()
        seconds = now - max(batch.started_at, self._committed_at)
        self._committed_at = now
        rows = sum(len(output.span.tokens) for output in batch.outputs)
        if any(output.is_prefill for output in batch.outputs):
            self._costs.observe_prefill(rows, seconds)
        else:
            self._costs.observe_decode(rows, seconds, drafted=not batch.only_decodes)

    def _commit_tokens(self, output: Output) -> None:
        sequence = output.sequence
        job = sequence.job
        if output.is_prefill:
            job.record_prefill(len(output.span.tokens))
        if output.prompt_scores:
            sequence.prompt_scores += output.prompt_scores.read_all()
        if not output.reaches_end:
            return
        if output.prompt_scores:
            job.sink(PromptScores(sequence.choice, tuple(sequence.prompt_scores)))
        if sequence.pending is output.samples[0].token:
            sequence.pending = None

        accepted = self._accept_samples(output)
        if output.draft:
            job.drafted += len(output.draft)
            job.accepted += accepted
            self._drafter.verified(sequence, len(output.draft), accepted)
        if sequence.generated == sequence.limit:
            sequence.detector.end("length")
        if sequence.detector.finish:
            job.finish_choice()

    def _accept_samples(self, output: Output) -> int:
        """Append the sampled tokens, up to the first that differs from the draft. Return how many agreed with it."""
        sequence = output.sequence
        constraint = sequence.sampler.constraint
        row: int | None = 0
        while row is not None and sequence.generated < sequence.limit and not sequence.detector.finish:
            if constraint and constraint.error:
                raise constraint.error
            token, logprob = output.samples[row].read()
            sequence.append(token, logprob)
            output.rows.append(row)
            row = output.draft.row_after(row, token)
        return 0 if not output.rows else len(output.rows) - (row is None)

    def _commit_kv(self, output: Output) -> None:
        sequence = output.sequence
        finished = sequence.detector.finish is not None
        if output.logits is not None and output.rows:
            self._drafter.learn(sequence, Verdict(output.draft, np.asarray(output.logits), output.rows))
        if not output.draft.is_chain:
            self.runner.keep_branch(sequence.state, sequence.computed - len(output.draft.paths), output.rows)
        if sequence.kv.mark and (output.draft or finished):
            sequence.state.rewind(len(sequence.tokens) - 1, sequence.kv.mark)
        if finished:
            self.scheduler.finish(sequence)
            return
        if self._kv.save_progress(sequence, prefilled=output.is_prefill):
            mx.clear_cache()
        if output.is_prefill:
            self._drafter.follow_prefill(sequence)

    def _encode_images(self) -> bool:
        """Run the vision encoder for one time slice. Return False if no sequence is waiting for it."""
        assert self._images
        helped = self._images.hand_out(self.scheduler.sequences)
        sequence = self._images.first_waiting(self.scheduler.sequences)
        if not sequence:
            return helped
        try:
            return self._images.step(sequence, self._context.wake) or helped
        except Exception as error:
            self.scheduler.fail([sequence], error)
            return True

    def _use_idle_time(self) -> bool:
        """While nothing else waits, load a draft model, or recompute conversations that have other arithmetic."""
        if self.scheduler.sequences or len(self._context.queue):
            return False
        footprint = self._parts.footprint
        self._served_at = time.perf_counter()
        if self._drafter.use_idle_time(IdleTime(self._pool - footprint.of(self._context_length), self._serve_clients)):
            return True
        longest = footprint.tokens_within(self._pool, self._context_length)
        return self.store.recompute_outdated(longest, self._context.wake)

    def _serve_clients(self) -> None:
        """In the midst of idle work, give any requests that have come as much time as that work has just taken."""
        self._context.let_others_run()
        now = time.perf_counter()
        if now - self._served_at > _LONGEST_IDLE_WORK:
            deadline = now + (now - self._served_at)
            while self._step_for_clients() and time.perf_counter() < deadline:
                pass
            self._served_at = time.perf_counter()

    @property
    def _pool(self) -> int:
        return self._context.budget.pool(self._context.memory)

    def fit_cache(self, nbytes: int) -> int:
        return self._kv.fit_caches(nbytes)

    def stats(self) -> dict[str, int]:
        sequences = [each for each in list(self.scheduler.sequences) if not each.job.background]
        running = sum(sequence.kv.reserved > 0 for sequence in sequences)
        return self.store.figures() | {
            "running": running,
            "paused": len(sequences) - running,
            "kv_reserved": self._context.memory.reserved,
            "kv_pool": self._pool,
            "images_encoded": self._images.encoded if self._images else 0,
        }

    def do_chores(self) -> bool:
        return self.store.cache.catch_up()

    def use_disk(self, settings: Settings) -> int:
        self.store.use_disk(settings.cache_root, settings.cache_disk, settings.cache_entries)
        disk = self.store.cache.disk
        return len(disk.conversations()) if disk else 0

    def close(self) -> None:
        """Keep the work of the running sequences, and flush the prefix cache."""
        jobs = [sequence.job for sequence in self.scheduler.sequences]
        try:
            self._commit_in_flight()
            for sequence in list(self.scheduler.sequences):
                self.scheduler.finish(sequence)
        finally:
            for flushed in self._parts.close():
                self._context.note_flush(flushed)
            for job in jobs:
                job.abandon()
