"""Decides which experts are in memory, and reads the others from disk on a few threads.

A *block* is one layer's experts. An expert has a few *parts*, such as its gate, up and down matrices, which are read
one by one into the same *slot*. This is the policy for every back end, and it touches no tensor.
"""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Protocol

import numpy as np

from warmlm.errors import one_line

_READERS = 4  # threads; an SSD needs several reads under way to reach its speed
_READ_SECONDS = 120  # the longest wait for one read
_DECAY = 0.93  # the weight of a token's choices, against those of the token after it
_HEAVIEST_PASS = 16  # a prefill chunk counts as this many tokens at most
_SWEEP_SHARE = 0.75  # a long pass that takes this much of one block is expected to take all of the later ones
_LEAST_PRECISION = 0.7  # of guesses; with less, the reads in vain cost more than the early ones save
_GUESSES_REMEMBERED = 100

_Key = tuple[int, int]  # a block, and an expert in it


class Slots(Protocol):
    """The memory that holds experts, in a back end's own form."""

    slot_bytes: int

    def read(self, slot: int, block: int, expert: int, part: int) -> int:
        """Fill one part of a slot, on a reader's thread. Return the bytes that were read."""

    def free(self, slot: int) -> None:
        """Give a slot's memory back."""


_Read = tuple[Slots, int, _Key, int]  # the slot to fill, the expert and its part
_Outcome = tuple[_Key, int, int | str, float]  # the expert, its part, the bytes or why it failed, and the time


@dataclass(frozen=True)
class BlockShape:
    experts: int
    parts: int


@dataclass
class Counts:
    """What the cache has done since the load."""

    chosen: int = 0  # experts, once for each pass that used them
    missed: int = 0  # of those, the ones that had to be read
    read_bytes: int = 0
    read_seconds: float = 0  # during which a read was under way


@dataclass
class _Entry:
    slot: int
    unread: set[int] = field(default_factory=set)  # its parts that are on their way


class ExpertCache:
    """Keeps the experts that recent tokens chose most often. It always has room for one whole block.

    It serves one pass at a time. A failed read sets `error` for good, and the model has to be loaded again.
    """

    def __init__(self, slots: Slots, blocks: Sequence[BlockShape], most_slots: int) -> None:
        self.counts = Counts()
        self.error: str | None = None  # the cause, with no path in it
        self.least_slots = max(block.experts for block in blocks)
        self.experts = sum(block.experts for block in blocks)
        self.capacity = self.least_slots
        self.slots = slots
        self._blocks = blocks
        self._most_slots = most_slots
        self._entries: dict[_Key, _Entry] = {}
        self._unused_slots = list(reversed(range(most_slots)))
        self._usage = np.zeros((len(blocks), self.least_slots))  # the share of recent tokens that chose each expert
        self._tokens_seen = [0.0] * len(blocks)  # with decay
        self._kept = np.full(self._usage.shape, np.inf)  # 0 for an expert that may be evicted
        self._current: tuple[int, Sequence[int]] = (-1, ())  # the block in use, and its `uses`
        self._is_sweeping = False
        self._pinned: set[_Key] = set()
        self._read_ahead: set[_Key] = set()  # of the next block
        self._guessed: list[_Key] = []  # of the next block, and not in memory then
        self._precision = 1.0  # the share of such guesses that has lately been right
        self._wanted: SimpleQueue[_Read | None] = SimpleQueue()
        self._finished: SimpleQueue[_Outcome] = SimpleQueue()
        self._reading = 0
        self._timed_until = 0.0
        for _ in range(_READERS):
            threading.Thread(
                target=_serve, args=(self._wanted, self._finished), name="warmlm-experts", daemon=True
            ).start()
            weakref.finalize(self, self._wanted.put, None)

    @property
    def nbytes(self) -> int:
        return len(self._entries) * self.slots.slot_bytes

    def fit(self, spare_bytes: int) -> None:
        """Hold no more than one block and `spare_bytes`. Experts that a pass is using go at its next block."""
        self.capacity = min(self._most_slots, self.least_slots + max(0, spare_bytes) // self.slots.slot_bytes)
        self._shrink()

    def request(self, block: int, uses: Sequence[int], guesses: Sequence[int] = ()) -> None:
        """Start to read what a pass needs of a block. `uses` has the number of rows that chose each expert.

        `guesses` are experts that the next block is likely to choose, the likeliest first.
        """
        if (block, uses) == self._current or self.error:
            return
        self._current = (block, uses)
        self._collect(wait=False)
        chosen = [(block, expert) for expert, rows in enumerate(uses) if rows]
        self._is_sweeping = max(uses) > _HEAVIEST_PASS and len(chosen) >= _SWEEP_SHARE * len(uses)
        self._note_usage(block, uses)
        self._note_misses(chosen)
        ahead = self._worth_reading_ahead(block + 1, guesses)[: self.capacity - len(chosen)]
        self._read_ahead = {key for key in ahead if key not in self._entries}
        self._pin({*chosen, *ahead})
        self._shrink()
        self._start_reading(chosen)
        self._start_reading(ahead)

    def deliver(self, block: int, uses: Sequence[int], parts: Sequence[int]) -> Iterator[list[int]]:
        """Yield the chosen experts whose `parts` are in memory, and the others as they arrive. It ends at an error."""
        self.request(block, uses)
        waiting = [expert for expert, rows in enumerate(uses) if rows]
        wait = False
        while waiting and not self.error:
            self._collect(wait=wait)
            ready = [expert for expert in waiting if self._entries[block, expert].unread.isdisjoint(parts)]
            wait = not ready
            if ready and not self.error:
                yield ready
                waiting = [expert for expert in waiting if expert not in ready]

    def slot_of(self, block: int, expert: int) -> int:
        return self._entries[block, expert].slot

    def finish_pass(self) -> None:
        """Let the last block's experts be evicted."""
        self._current = (-1, ())
        self._guessed = []
        self._pin(set())

    def _note_usage(self, block: int, uses: Sequence[int]) -> None:
        """Keep a weighted mean for each block, so that the blocks that a pass has yet to reach don't look unused."""
        tokens = min(max(uses), _HEAVIEST_PASS)
        self._tokens_seen[block] = self._tokens_seen[block] * _DECAY**tokens + tokens
        usage = self._usage[block, : len(uses)]
        usage += (np.divide(uses, sum(uses)) - usage) * (tokens / self._tokens_seen[block])

    def _note_misses(self, chosen: list[_Key]) -> None:
        self.counts.chosen += len(chosen)
        self.counts.missed += sum(key not in self._entries or key in self._read_ahead for key in chosen)
        for key in self._guessed:
            self._precision += ((key in chosen) - self._precision) / _GUESSES_REMEMBERED

    def _worth_reading_ahead(self, block: int, guesses: Sequence[int]) -> list[_Key]:
        """Return the experts of the next block to read while this one computes."""
        guessed = [(block, expert) for expert in dict.fromkeys(guesses)]
        self._guessed = [key for key in guessed if key not in self._entries]
        if guessed:
            return guessed if self._precision >= _LEAST_PRECISION else []
        # The last block runs only for the rows that need logits.
        if self._is_sweeping and block + 1 < len(self._blocks):
            return [(block, expert) for expert in range(self._blocks[block].experts)]
        return []

    def _pin(self, keys: set[_Key]) -> None:
        changed, self._pinned = self._pinned ^ keys, keys
        for key in changed:
            self._update_kept(key)

    def _update_kept(self, key: _Key) -> None:
        entry = self._entries.get(key)
        self._kept[key] = 0 if entry and not entry.unread and key not in self._pinned else np.inf

    def _start_reading(self, keys: list[_Key]) -> None:
        """Read every missing expert's first parts first, since a pass can use those while the last ones arrive."""
        missing = [key for key in keys if key not in self._entries]
        if not missing:
            return
        parts = range(self._blocks[missing[0][0]].parts)
        for key in missing:
            slot = self._take_slot()
            if slot is None:
                return
            self._entries[key] = _Entry(slot, set(parts))
            for part in parts[:-1]:
                self._submit(key, part)
        for key in missing:
            self._submit(key, parts[-1])

    def _submit(self, key: _Key, part: int) -> None:
        if not self._reading:
            self._timed_until = time.perf_counter()
        self._reading += 1
        self._wanted.put((self.slots, self._entries[key].slot, key, part))

    def _collect(self, *, wait: bool) -> None:
        """Take note of the reads that have finished. With `wait`, of one at least."""
        while wait or not self._finished.empty():
            wait = False
            try:
                key, part, result, finished_at = self._finished.get(timeout=_READ_SECONDS)
            except Empty:
                self._fail(f"the disk gave nothing for {_READ_SECONDS} seconds")
                return
            self._reading -= 1
            if isinstance(result, str):
                self._fail(result)
                return
            self.counts.read_bytes += result
            self.counts.read_seconds += max(0, finished_at - self._timed_until)
            self._timed_until = max(self._timed_until, finished_at)
            self._entries[key].unread.remove(part)
            self._update_kept(key)

    def _fail(self, reason: str) -> None:
        self.error = self.error or f"can't read the model's experts from disk: {reason}"

    def _take_slot(self) -> int | None:
        """Return an unused slot, or that of the least used expert. Return None after an error."""
        if len(self._entries) < self.capacity:
            return self._unused_slots.pop()
        while not self.error:
            slot = self._evict()
            if slot is not None:
                return slot
            self._collect(wait=True)  # for experts that were read ahead in vain
        return None

    def _evict(self) -> int | None:
        """Forget the least used expert that can go, and return its slot."""
        scores = self._usage + self._kept
        if self._is_sweeping:
            scores[self._current[0] + 1 :] += 1  # the pass is about to need these
        key = divmod(int(scores.argmin()), self.least_slots)
        if scores[key] == np.inf:
            return None
        slot = self._entries.pop(key).slot
        self._update_kept(key)
        return slot

    def _shrink(self) -> None:
        while len(self._entries) > self.capacity:
            slot = self._evict()
            if slot is None:
                return
            self.slots.free(slot)
            self._unused_slots.append(slot)


def _serve(wanted: SimpleQueue[_Read | None], finished: SimpleQueue[_Outcome]) -> None:
    """Read until the cache is dropped. An idle reader refers to nothing that would keep the cache alive."""
    for outcome in map(_read, iter(wanted.get, None)):
        finished.put(outcome)


def _read(read: _Read) -> _Outcome:
    slots, slot, key, part = read
    try:
        result: int | str = slots.read(slot, *key, part)
    except Exception as error:
        result = error.strerror if isinstance(error, OSError) and error.strerror else one_line(error)
    return key, part, result, time.perf_counter()
