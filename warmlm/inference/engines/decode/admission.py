"""Takes a choice from the queue to a sequence that can run, with all that the cache has for it."""

from bisect import insort
from collections.abc import Callable

from warmlm.cache.prefix_cache import Hit
from warmlm.cache.respell import find_edits
from warmlm.chat.vocabulary import Vocabulary
from warmlm.inference.budget import Reservations
from warmlm.inference.engines.decode.scheduler import Scheduler
from warmlm.inference.job import Job, Sequence, respelled
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.graph import Runner
from warmlm.inference.sampling.sampler import Sampler
from warmlm.inference.sampling.stop import StopDetector

_WORTH_WAITING = 16  # tokens that another request is about to compute


class Admission:
    def __init__(
        self,
        runner: Runner,
        store: KVStore,
        scheduler: Scheduler,
        reservations: Reservations,
        vocabulary: Vocabulary,
        context: int,
        wake: Callable[[], None],
    ) -> None:
        self._runner, self._store, self._scheduler = runner, store, scheduler
        self._reservations = reservations
        self._vocabulary, self._context, self._wake = vocabulary, context, wake

    def sequence_for(self, job: Job, choice: int) -> Sequence:
        request, (index, sibling) = job.request, divmod(choice, job.request.n)
        prompt = job.prompts[index]
        if prompt.replies and not sibling:
            edits = find_edits(prompt.key, prompt.replies, self._store.cache.roots, self._vocabulary.text_bytes_of)
            if edits and len((edited := respelled(prompt, edits)).tokens) < self._context:
                prompt = job.prompts[index] = edited
        room = self._context - len(prompt.tokens)
        closing = prompt.reply_format.end_of_thinking if request.thinking_budget else ""
        return Sequence(
            job,
            choice,
            prompt,
            list(prompt.tokens),
            request.reply_limit(room),
            Sampler(
                self._runner.xp,
                request.sampling,
                sibling,
                prompt.tokens,
                self._runner.width,
                request.constraint and request.constraint.copy(),
            ),
            StopDetector(self._vocabulary, request, prompt.reply_format, choice, job.sink),
            list(prompt.checkpoints) if self._runner.layout.needs_snapshots else [],
            self._vocabulary.encode_continuation(closing) if closing else [],
        )

    def start(self, sequence: Sequence) -> bool:
        """Gives the sequence its state. False while it waits for the disk, or for a request with the same prefix."""
        while not sequence.state:
            if sequence.scoring:
                sequence.hit, sequence.prompt_scores = Hit(), []
            elif not sequence.hit:
                if self._waits_for_leader(sequence):
                    return False
                sequence.hit = self._store.find(sequence.key, self._wake)
            self.fit_cache()  # after the look-up, whose hit keeps its rows
            if not sequence.hit.ready:
                return False
            hit, sequence.hit = sequence.hit, None
            sequence.state = self._store.resume(sequence.key, hit)
        sequence.kept, sequence.reserved = hit.length, max(sequence.reserved, sequence.state.longest)
        sequence.job.note_start(sequence, hit)
        return True

    def fit_cache(self) -> None:
        """The cache has the memory that running sequences leave."""
        self._store.fit(max(0, self._reservations.pool - self._reservations.nbytes))

    def _waits_for_leader(self, sequence: Sequence) -> bool:
        leader, shared = self._scheduler.leader_of(sequence)
        cache, layout = self._store.cache, self._runner.layout
        if not (leader and layout.known and cache.can_hold(shared)):
            return False
        gain = shared - cache.resumable(sequence.key[:shared])
        if gain < (1 if leader.job is sequence.job else _WORTH_WAITING):
            return False
        if leader.state and leader.computed >= shared:
            self._store.keep(leader.key, leader.state)
            return False
        if layout.needs_snapshots and shared not in leader.checkpoints:
            insort(leader.checkpoints, shared)
        return True
