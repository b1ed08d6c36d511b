"""Gives sequences their KV cache: memory from the budget, and as much as the prefix cache has for them."""

from bisect import bisect_right, insort

from warmlm.cache.prefix_cache import Hit
from warmlm.cache.tree import shared_length
from warmlm.inference.engines.base import EngineContext
from warmlm.inference.engines.decode.parts import DRAFT_SHARE, DecodeParts
from warmlm.inference.engines.decode.sequence import Sequence, Status
from warmlm.inference.request import GenerateRequest

_HEADROOM = 256  # tokens reserved ahead of a reply
_ONE_STEP = 66  # the most tokens that the passes in flight can add
_SAVE_EVERY = 256  # tokens; a crash loses no more than this
_WORTH_WAITING = 16  # tokens that another request is about to compute


class KVManager:
    """The one owner of a model's KV memory: it reserves for running sequences, and the prefix caches get the rest."""

    def __init__(self, parts: DecodeParts, context: EngineContext[GenerateRequest], sequences: list[Sequence]) -> None:
        """`sequences` is the scheduler's own list."""
        self._store = parts.store
        self._draft_store = parts.draft_store
        self._layout = parts.runner.layout
        self._footprint = parts.footprint
        self._context = context
        self._sequences = sequences
        self._store.pin(lambda: [sequence.key for sequence in sequences])

    def reserve(self, sequence: Sequence) -> bool:
        """Set aside memory for the sequence's next steps. It reserves as it grows, so a large cap costs nothing."""
        final_length = len(sequence.prompt.tokens) + sequence.limit
        if sequence.kv.reserved >= min(final_length, len(sequence.tokens) + _ONE_STEP):
            return True
        tokens = min(final_length, len(sequence.tokens) + _HEADROOM)
        beside = self._reserved_bytes(without=sequence)
        if not self._context.reserve(beside + self._footprint.of(tokens), alone=not beside):
            return False
        sequence.kv.reserved = tokens
        return True

    def refuse_if_hopeless(self) -> None:
        self._context.refuse_if_hopeless()

    def update_budget(self) -> None:
        """Record what the sequences have reserved now, and have every model's prefix cache fitted around it."""
        self._context.memory.reserved = self._reserved_bytes()
        self._context.fit_caches()

    def fit_caches(self, nbytes: int) -> int:
        """Divide `nbytes` between the model's prefix cache and its draft model's. Return how much they hold."""
        if not self._draft_store:
            self._store.fit(nbytes)
            return self._store.nbytes
        self._draft_store.fit(int(nbytes * DRAFT_SHARE))
        self._store.fit(int(nbytes * (1 - DRAFT_SHARE)))
        return self._store.nbytes + self._draft_store.nbytes

    def start(self, sequence: Sequence) -> bool:
        """Give the sequence its cached prefix. Return False while it waits for the disk or for another sequence."""
        kv = sequence.kv
        while not kv.state:  # if a cached file turns out to be damaged, the prompt is looked up again
            if sequence.scores_prompt:
                kv.hit = Hit()
                sequence.prompt_scores = []
            elif not kv.hit:
                if self._waits_for_leader(sequence):
                    return False
                kv.hit = self._store.find(sequence.key, self._context.wake)
            self.update_budget()  # after the look-up, since a hit holds on to its rows
            if not kv.hit.ready:
                return False
            hit = kv.hit
            kv.hit = None
            kv.state = self._store.resume(sequence.key, hit)
        kv.saved = hit.length
        kv.reserved = max(kv.reserved, kv.state.longest)  # it may have taken over a longer sequence's buffers
        _record_start(sequence, hit)
        return True

    def save_progress(self, sequence: Sequence, *, prefilled: bool) -> bool:
        """Cache new KV, at a snapshot position or after enough tokens. Return True if it did.

        Between snapshots only the disk gets it, so that memory holds a running sequence's KV once.
        """
        at_snapshot = prefilled and sequence.computed in sequence.kv.snapshot_points
        if not at_snapshot and sequence.computed - sequence.kv.saved < _SAVE_EVERY:
            return False
        if at_snapshot:
            self._store.keep(sequence.key, sequence.state, snapshot=True, wait=False)
        else:
            self._store.save_to_disk(sequence.key, sequence.state)
        sequence.kv.saved = sequence.computed
        return True

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        """Take the sequence's memory back. With `keep`, its KV goes to the prefix cache."""
        kv = sequence.kv
        state = kv.state
        kv.state = None
        kv.hit = None
        kv.mark = None
        kv.reserved = 0
        self.update_budget()
        if state and keep:
            self._store.release(sequence.key, state, wait=False)
        elif state:
            self._store.discard(state)

    def _reserved_bytes(self, without: Sequence | None = None) -> int:
        holders = (each for each in self._sequences if each.kv.reserved and each is not without)
        return sum(self._footprint.of(each.kv.reserved) for each in holders)

    def _waits_for_leader(self, sequence: Sequence) -> bool:
        """Tell whether another sequence is about to compute enough of this one's prompt to be worth waiting for."""
        leader, shared = self._leader_of(sequence)
        cache = self._store.cache
        if not (leader and self._layout.known and cache.can_hold(shared)):
            return False
        gain = shared - cache.resumable(sequence.key[:shared])
        if gain < (1 if leader.job is sequence.job else _WORTH_WAITING):
            return False
        if leader.running and leader.computed >= shared:
            self._store.keep(leader.key, leader.state)
            return False
        if self._layout.needs_snapshots and shared not in leader.kv.snapshot_points:
            insort(leader.kv.snapshot_points, shared)
        return True

    def _leader_of(self, sequence: Sequence) -> tuple[Sequence | None, int]:
        """Find the started sequence that shares most of this one's prompt, and how many tokens it shares."""
        wanted = sequence.key[:-1]
        started = [other for other in self._sequences if other.running or other.kv.hit]
        shares = [(other, shared_length(other.key[:-1], wanted)) for other in started]
        return max(shares, key=lambda share: share[1], default=(None, 0))


def _record_start(sequence: Sequence, hit: Hit) -> None:
    job = sequence.job
    job.record_start()
    # Usage counts each prompt once: not for its other choices, and not again after a preemption.
    if sequence.choice % job.request.n or sequence.status is Status.PREEMPTED:
        return
    changed_message = None
    ends = sequence.prompt.message_ends
    if hit.differs_at is not None and ends and hit.differs_at < ends[-1]:
        changed_message = bisect_right(ends, hit.differs_at)
    job.record_cache_hit(hit.from_memory, hit.length - hit.from_memory, changed_message)
