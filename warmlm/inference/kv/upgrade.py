"""Computes again, while the server is idle, the conversations that were stored with other arithmetic.

The old KV is close to the new, and depends on all the tokens before it. Comparing the two shows which conversation
an old file belongs to, and whether its folder is this checkpoint's at all. A wrong guess can only waste time,
since no old KV is ever served.
"""

import logging
import math
from collections.abc import Callable, Generator
from functools import partial
from typing import Protocol, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.cache import files
from warmlm.cache.disk import DiskCache
from warmlm.cache.outdated import OldFile, OutdatedFolder, Siblings, find_outdated
from warmlm.cache.prefix_cache import Hit, PrefixCache
from warmlm.cache.rows import Rows
from warmlm.inference.kv.arrays import from_bytes
from warmlm.inference.kv.source import KVSource
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.transfer import Export

log = logging.getLogger("warmlm")

_PASS_TOKENS = 64  # a request that arrives waits for at most one such pass
_COMPARED_TOKENS = 16
_NEAREST_TOKENS = 3  # of those; what comes before a file shows most in its first tokens
_PARENTS_TRIED = 16
# Relative differences between old and new KV.
_ROUNDING = 1e-3
_SAME_CHECKPOINT = 0.08

_Result = TypeVar("_Result")
_Steps = Generator[bool, None, _Result]  # yields True after a forward pass, and False while it waits for the disk


class _Store(Protocol):
    cache: PrefixCache

    def resume(self, tokens: list[int], hit: Hit) -> SequenceCache | None: ...

    def keep(self, tokens: list[int], state: SequenceCache, *, snapshot: bool = False) -> None: ...


class Upgrade:
    """Moves the conversations of outdated folders into `store`, a step at a time, and then deletes those folders."""

    def __init__(
        self, runner: KVSource, store: _Store, disk: DiskCache, longest: int, wake: Callable[[], None]
    ) -> None:
        """It computes no sequence past `longest` tokens. `wake` is called when a wait for the disk is over."""
        self._runner = runner
        self._store = store
        self._disk = disk
        self._longest = longest
        self._wake = wake
        self._folders: list[OutdatedFolder] | None = None
        self._to_compute: list[OldFile] = []  # placed, in the first of the folders
        self._noise = _ROUNDING  # the largest difference that has turned out to be the arithmetic's
        self._state: SequenceCache | None = None
        self._tokens: list[int] = []  # that the state has computed
        self._steps = self._run()

    def step(self) -> bool:
        """Do at most one forward pass. Return False if there is nothing to do, for now or for good."""
        return next(self._steps, False)

    def pause(self) -> None:
        """Cache the work so far and free its memory, since a request needs the model."""
        if self._state:
            self._store.keep(self._tokens, self._state, snapshot=True)
            self._steps.close()
            self._steps = self._run()

    def _run(self) -> _Steps[None]:
        try:
            if self._folders is None:
                self._folders = yield from self._choose_folders()
            while self._folders:
                yield from self._recompute(self._folders[0])
                self._disk.drop_folder(self._folders.pop(0).path)
                log.info("the stored conversations are in the cache again")
        finally:
            self._state = None

    def _choose_folders(self) -> _Steps[list[OutdatedFolder]]:
        layout = self._runner.layout
        found = []
        # A release that ignored a model's sliding window stored a row of every layer for each token.
        for row_bytes in {layout.row_bytes, sum(shape.row_bytes for shape in layout.shapes)}:
            found += yield from self._in_background(partial(find_outdated, self._disk, row_bytes))
        differences = {}
        for each in found:
            differences[each] = yield from self._difference(each.unplaced[0], None)
        untagged = [each for each in found if not each.is_tagged and differences[each] <= _SAME_CHECKPOINT]
        chosen = [each for each in found if each.is_tagged] + sorted(untagged, key=differences.__getitem__)[:1]
        if chosen:
            self._noise = max(_ROUNDING, min(differences[each] for each in chosen))
            log.info("this version computes KV differently, so stored conversations are recomputed while it is idle")
        return chosen

    def _recompute(self, folder: OutdatedFolder) -> _Steps[None]:
        while self._to_compute or folder.unplaced:
            if not self._to_compute:
                yield from self._place_first(folder)
                continue
            file = self._to_compute[-1]
            yield from self._compute_file(folder, file)
            following = yield from self._place_after(folder, file)
            self._to_compute[-1:] = following

    def _place_after(self, folder: OutdatedFolder, file: OldFile) -> _Steps[Siblings]:
        """Place the files that go on from the end of `file`, if they are easily found while its state is at hand."""
        starting_here = [siblings for siblings in folder.unplaced if siblings[0].start == file.end]
        for siblings in starting_here:
            parents = folder.parents_of(siblings)
            if parents[:1] != [file]:
                continue
            if len(parents) == 1 or (yield from self._difference(siblings, file)) <= 2 * self._noise:
                folder.place(siblings, file)
                return siblings
        return []

    def _place_first(self, folder: OutdatedFolder) -> _Steps[None]:
        """Place the unplaced files with the lowest position, after the parent that explains their KV best."""
        siblings = folder.unplaced[0]
        parents = [file for file in folder.parents_of(siblings) if file.is_placed][:_PARENTS_TRIED]
        if siblings[0].start and not parents:  # what came before them has been evicted
            folder.unplaced.remove(siblings)
            return
        differences = {}
        for parent in parents if len(parents) > 1 else ():
            differences[parent] = yield from self._difference(siblings, parent)
            if differences[parent] <= 2 * self._noise:
                break
        folder.place(siblings, min(parents, key=lambda parent: differences.get(parent, math.inf), default=None))
        self._to_compute += siblings

    def _compute_file(self, folder: OutdatedFolder, file: OldFile) -> _Steps[None]:
        tokens = self._computable(file.conversation(file.end))
        snapshots = [len(tokens)] if self._lacks_windows(file) else folder.snapshots_in(file)
        for end in sorted({*snapshots, len(tokens)}):
            if file.start < end <= len(tokens) and self._store.cache.resumable(tokens[:end]) < end:
                state = yield from self._advance(tokens[:end])
                self._store.keep(tokens, state, snapshot=end in snapshots)

    def _difference(self, siblings: Siblings, parent: OldFile | None) -> _Steps[float]:
        """Return how far the siblings' stored KV is from what they get after `parent`. It is 0 if none is stored."""
        file = max(siblings, key=lambda each: each.end)
        before = parent.conversation(file.start) if parent else []
        tokens = self._computable(before + file.header.tokens[:_COMPARED_TOKENS])[len(before) :]
        if not tokens:
            return _SAME_CHECKPOINT  # neither a match nor ruled out
        if not file.header.width:
            return 0.0
        stored = yield from self._in_background(partial(_read_start, file, len(tokens)))
        if stored is None:
            return _SAME_CHECKPOINT
        state = yield from self._advance(before)
        mark = state.mark()
        self._runner.prefill(state, tokens)
        export = Export(state)
        export_rows = export.rows_of_every_layer if self._lacks_windows(file) else export.rows
        computed = export_rows(len(before), state.length)
        export.finish()
        state.rewind(len(before), mark)
        yield True
        differences = _relative_differences(_floats(state, stored), _floats(state, computed))
        # For a folder the median counts, since rounding alone may send one token to another expert.
        return float(np.mean(differences[:_NEAREST_TOKENS]) if parent else np.median(differences))

    def _lacks_windows(self, file: OldFile) -> bool:
        """Return whether the file is from when every layer of the model had full attention, and so no snapshots."""
        return file.header.width != self._runner.layout.row_bytes

    def _advance(self, tokens: list[int]) -> _Steps[SequenceCache]:
        """Return the state after `tokens`, going on from the one at hand or from the cache."""
        if tokens[: len(self._tokens)] != self._tokens:
            self._state = None
        while not self._state:
            hit = self._store.cache.find(tokens, self._wake)
            while not hit.ready:
                yield False
            self._state = self._store.resume(tokens, hit)
            self._tokens = tokens[: hit.length]
        state = self._state
        while state.length < len(tokens):
            self._runner.prefill(state, tokens[state.length : state.length + _PASS_TOKENS])
            self._tokens = tokens[: state.length]
            yield True
        return state

    def _computable(self, tokens: list[int]) -> list[int]:
        """Cut `tokens` at the longest sequence that fits, and at the first id of an image or an adapter."""
        ids = np.array(tokens[: self._longest], np.int64)
        unknown = np.flatnonzero((ids < 0) | (ids >= self._runner.width))
        return tokens[: unknown[0] if unknown.size else ids.size]

    def _in_background(self, work: Callable[[], _Result]) -> _Steps[_Result]:
        future = self._disk.in_background(work, self._wake)
        while not future.done():
            yield False
        return future.result()


def _read_start(file: OldFile, count: int) -> Rows | None:
    try:
        return files.read(file.path, file.header)[:count]
    except (OSError, files.BadFile):
        return None


def _floats(state: SequenceCache, rows: Rows) -> NDArray[np.float32]:
    return np.asarray(from_bytes(rows, (state.full or state.windows)[0].shape.dtype).astype(mx.float32))


def _relative_differences(old: NDArray[np.float32], new: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):
        differences = np.linalg.norm(old - new, axis=1) / np.linalg.norm(new, axis=1)
    return np.asarray(np.nan_to_num(differences, nan=1.0))
