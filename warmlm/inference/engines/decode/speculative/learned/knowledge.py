"""What the drafter has learned of one model, and its copy in the disk cache."""

from concurrent.futures import Future

import numpy as np

from warmlm.cache.journal import Journal
from warmlm.cache.prefix_cache import PrefixCache
from warmlm.cache.rows import Rows
from warmlm.inference.engines.decode.speculative.learned.context import FIRST_WEIGHTS
from warmlm.inference.engines.decode.speculative.learned.mixer import Mixer
from warmlm.inference.engines.decode.speculative.learned.table import EXAMPLE, ExampleTable, Signatures

FORMAT = "learned drafts 1"  # change it with `EXAMPLE`, the features or the mixer
_STORED_TOGETHER = 1024  # examples; fewer wait for the next reply's end, or for the model's


class Knowledge:
    def __init__(self, cache: PrefixCache, capacity: int, width: int) -> None:
        """`width` is that of the model's logits."""
        self.width = width
        self.table = ExampleTable(capacity)
        self.signatures = Signatures(width)
        self.mixer = Mixer(FIRST_WEIGHTS)
        self._cache = cache
        self._stored = 0  # how many of the table's examples need no writing
        self._journal: Journal | None = None
        self._reading: Future[tuple[Rows, Rows | None]] | None = None
        self._open_journal()

    def take_stored(self) -> None:
        """Add what an earlier run learned, if it has been read by now."""
        if not (self._reading and self._reading.done()):
            return
        rows, state = self._reading.result()
        self._reading = None
        unstored = self.table.latest(self.table.added - self._stored)
        self.table.add(rows.reshape(-1).view(EXAMPLE))
        self._stored = self.table.added
        self.table.add(unstored)
        if state is not None:
            statistics, mixer = np.split(state.view(np.float32), [self.signatures.statistics.size])
            self.signatures.statistics.ravel()[:] = statistics
            self.mixer.state.ravel()[:] = mixer

    def store_if_due(self) -> None:
        if self.table.added - self._stored >= _STORED_TOGETHER:
            self.store()

    def store(self) -> None:
        self._open_journal()
        self.take_stored()
        examples = self.table.latest(self.table.added - self._stored)
        self._stored = self.table.added
        if self._journal and len(examples):
            rows = examples.view(np.uint8).reshape(len(examples), -1)
            self._journal.append(examples["context"][:, 0].tolist(), rows, self._state())

    def _state(self) -> Rows:
        return np.concatenate([self.signatures.statistics.ravel(), self.mixer.state.ravel()]).view(np.uint8)

    def _open_journal(self) -> None:
        """Follow the prefix cache, whose folder a client of the bridge may change or close."""
        disk = self._cache.disk
        if disk is not (self._journal and self._journal.disk):
            self._journal = Journal(disk, FORMAT, self.table.capacity) if disk else None
            self._reading = self._journal.read(EXAMPLE.itemsize, self._state().size) if self._journal else None
