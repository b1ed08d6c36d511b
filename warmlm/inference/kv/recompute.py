"""Recomputes, while the server is idle, the conversations that a model stored with other arithmetic.

Old KV is never served. Only its tokens are used, and its files are deleted once the new KV is on disk.
The work is written as generators, so that it can be advanced by one forward pass at a time.
"""

import logging
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Protocol, TypeVar

from warmlm.cache import folder, index
from warmlm.cache.disk import DiskCache
from warmlm.cache.index import DiskTree
from warmlm.cache.prefix_cache import Hit, PrefixCache
from warmlm.errors import one_line
from warmlm.inference.kv.source import KVSource
from warmlm.inference.kv.state import SequenceCache

log = logging.getLogger("warmlm")

_PASS_TOKENS = 64  # a request that arrives waits for at most one such pass
_SAVE_TOKENS = 256  # are written at a time, so that the write queue drops none

_Result = TypeVar("_Result")
Steps = Generator[bool, None, _Result]  # yields True after a forward pass, and False while it waits for the disk
Task = Callable[["Recomputer"], Steps[None]]


class _Store(Protocol):
    cache: PrefixCache

    def resume(self, tokens: list[int], hit: Hit) -> SequenceCache | None: ...

    def keep(self, tokens: list[int], state: SequenceCache, *, snapshot: bool = False) -> None: ...


class Recomputer:
    """Computes tokens into `store` for its `tasks`, which find the conversations. No error of theirs escapes."""

    def __init__(
        self,
        runner: KVSource,
        store: _Store,
        disk: DiskCache,
        max_tokens: int,
        wake: Callable[[], None],
        tasks: list[Task],
    ) -> None:
        """No sequence grows past `max_tokens`. `wake` is called from another thread when a wait for the disk ends."""
        self.runner = runner
        self.disk = disk
        self._store = store
        self._max_tokens = max_tokens
        self._wake = wake
        self._state: SequenceCache | None = None
        self._tokens: list[int] = []  # that the state has computed
        self._has_begun = False
        self._steps = self._run(tasks)

    def step(self) -> bool:
        """Do at most one forward pass. Return False if all is done, or the next step waits for the disk."""
        return next(self._steps, False)

    def pause(self) -> None:
        """Cache the work so far and free its memory, since a request needs the model."""
        if self._state:
            with self.skipping_errors():
                self._store.keep(self._tokens, self._state, snapshot=True)
        self._state = None

    def close(self) -> None:
        """Cache the work so far, and end the generators, whose reference cycle would keep the model in memory."""
        self.pause()
        self._steps.close()

    @contextmanager
    def skipping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._state = None
            log.warning("a stored conversation can't be recomputed, so its files stay: %s", one_line(error))
            log.debug("its traceback", exc_info=True)

    def compute(self, tokens: list[int], snapshots: Collection[int]) -> Steps[bool]:
        """Cache `tokens`, with snapshots at some positions. Return True if the disk has all that can be recomputed."""
        cache = self._store.cache
        wanted = self.computable(tokens)
        cached = cache.resumable(wanted)
        ends = {*snapshots, *range(_SAVE_TOKENS, len(wanted), _SAVE_TOKENS), len(wanted)}
        for end in sorted(end for end in ends if cached < end <= len(wanted)):
            if not self._has_begun:
                self._has_begun = True
                log.info("the arithmetic has changed, so stored conversations are recomputed while the server is idle")
            self._store.keep(wanted, (yield from self.advance(wanted[:end])), snapshot=end in snapshots)
            yield from self.wait_for(self.disk.flushed())
            cache.catch_up()  # a large snapshot may not have fitted in the queue behind its rows
        self.disk.forget_lost()
        is_cut = len(wanted) == self._max_tokens < len(tokens)
        return not is_cut and self.disk.tree.match(wanted).length == len(wanted)

    def advance(self, tokens: list[int]) -> Steps[SequenceCache]:
        """Return the state after `tokens`. The caller must not keep it across a yield, where `pause` may drop it."""
        if tokens[: len(self._tokens)] != self._tokens:
            self._state = None
        while not self._state or self._state.length < len(tokens):
            if self._state:
                done = self._state.length
                self._tokens = tokens[: done + _PASS_TOKENS]
                self.runner.prefill(self._state, self._tokens[done:])
                yield True
            else:
                yield from self._resume(tokens)
        return self._state

    def computable(self, tokens: list[int]) -> list[int]:
        """Cut `tokens` at the longest sequence that fits, and at the first id of an image, an adapter or a salt."""
        return list(takewhile(lambda token: 0 <= token < self.runner.width, tokens[: self._max_tokens]))

    def read(self, work: Callable[[], _Result]) -> Steps[_Result]:
        """Run `work` on one of the disk's reader threads."""
        return self.wait_for(self.disk.on_reader(work, lambda: None))

    def wait_for(self, future: Future[_Result]) -> Steps[_Result]:
        future.add_done_callback(lambda _: self._wake())
        while not future.done():
            yield False
        return future.result()

    def _resume(self, tokens: list[int]) -> Steps[None]:
        hit = self._store.cache.find(tokens, self._wake)
        while not hit.ready:
            yield False
        self._state = self._store.resume(tokens, hit)
        self._tokens = tokens[: hit.length]

    def _run(self, tasks: list[Task]) -> Steps[None]:
        for task in tasks:
            with self.skipping_errors():
                yield from task(self)
        self._state = None
        if self._has_begun:
            log.info("the recomputing of stored conversations has ended")


def recompute_predecessors(recomputer: Recomputer) -> Steps[None]:
    """Take over the folders whose identity differs from the model's only in its arithmetic."""
    disk = recomputer.disk
    for path, tree in (yield from recomputer.read(partial(_read_predecessors, disk))):
        for last in reversed(index.conversations(tree)):
            tokens = [token for node in index.path_to(last) for token in node.tokens]
            snapshots = {node.start for node in tree.match(tokens).snapshots()}
            snapshots.add(len(recomputer.computable(tokens)))
            with recomputer.skipping_errors():
                if (yield from recomputer.compute(tokens, snapshots)):
                    index.remove_conversation(tree, last)  # at once, so that the new files need no other room
        if not tree.roots:
            disk.on_writer(partial(disk.quota.delete_folder, path))


def _read_predecessors(disk: DiskCache) -> list[tuple[Path, DiskTree]]:
    found = []
    for path in folder.model_folders(disk.root):
        is_sibling = path.parent == disk.folder.parent and path != disk.folder
        identity = folder.identity_of(path) if is_sibling else None
        if identity and identity.model_digest == disk.identity.model_digest:
            tree = DiskTree(0, disk.delete)
            index.rebuild(tree, path, identity)
            found.append((path, tree))
    return found
