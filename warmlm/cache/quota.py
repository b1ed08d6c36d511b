"""Keeps the files of all models in a cache folder within --cache-disk, by evicting the least recently used.

A file's modification time is the time of its last use, so all processes agree on the order. Using a prefix marks
every file along it, so a file is never older than one that follows it, and a conversation loses its end first.
"""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from warmlm.cache import folder
from warmlm.cache.folder import Listed

_RESCAN_SHARE = 1 / 16  # of the budget; after writing that much, a process looks at what others have written


class Quota:
    """The bytes in one cache folder. Its methods wait for the disk, so only writer threads call them."""

    def __init__(self, root: Path) -> None:
        self.nbytes = 0  # as of the last scan, with this process's changes since
        self._root = root
        self._lock = threading.Lock()
        self._written_since_scan = 0
        self._victims: list[Listed] = []  # from the last scan; the last is the next to be evicted
        self._replaced: list[Path] = []  # these are evicted before any victim

    def fit(self, budget: int) -> None:
        """Scan the folder, and evict down to `budget`."""
        with self._lock:
            self._scan()
            self._evict_to(budget)

    @contextmanager
    def room_for(self, nbytes: int, budget: int) -> Iterator[None]:
        """Evict until a new file fits, which the block then writes. Raise `OSError` if too little can be deleted."""
        with self._lock:
            limit = budget - nbytes
            if self._written_since_scan > budget * _RESCAN_SHARE or not self._evict_to(limit):
                self._scan()
            if not self._evict_to(limit):
                raise OSError(errno.EDQUOT, "its old files can't be deleted")
            yield
            self.nbytes += nbytes
            self._written_since_scan += nbytes

    def delete(self, path: Path) -> None:
        with self._lock:
            self._delete(path)

    def delete_folder(self, path: Path) -> None:
        for file in reversed(folder.list_files(path)):
            self.delete(file.path)

    def evict_first(self, path: Path) -> None:
        """Note that a file's tokens have been stored again elsewhere, so it is the cheapest to lose."""
        with self._lock:
            self._replaced.append(path)

    def _scan(self) -> None:
        ranked = [each for path in folder.model_folders(self._root) for each in _last_uses(path)]
        ranked.sort(key=lambda each: (-each[0], each[1].start))
        self._victims = [file for _, file in ranked]
        self.nbytes = sum(file.nbytes for file in self._victims)
        self._written_since_scan = 0

    def _evict_to(self, limit: int) -> bool:
        """Return False if the victims ran out first."""
        while self.nbytes > limit and self._replaced:
            self._delete(self._replaced.pop())
        while self.nbytes > limit and self._victims:
            victim = self._victims.pop()
            with suppress(OSError):  # another process has evicted it, and written something in its place
                if victim.path.stat().st_mtime == victim.used:  # or else it has been used since the scan
                    self._delete(victim.path)
        return self.nbytes <= limit

    def _delete(self, path: Path) -> None:
        with suppress(OSError):
            nbytes = path.stat().st_size
            os.unlink(path)
            self.nbytes = max(0, self.nbytes - nbytes)
            path.parent.rmdir()  # succeeds after the folder's last file


_quotas: WeakValueDictionary[tuple[int, Path], Quota] = WeakValueDictionary()


def quota_of(root: Path) -> Quota:
    """Return the quota that this process's models share. A forked child gets its own, since a lock may be held."""
    return _quotas.setdefault((os.getpid(), root), Quota(root))


def _last_uses(path: Path) -> Iterator[tuple[float, Listed]]:
    """Yield each of a model's files with the time by which it is evicted."""
    marks_whole_prefixes = path.name.startswith(folder.FOLDER_PREFIX)
    latest = 0.0
    for file in reversed(folder.list_files(path)):
        # In a folder of another format version, any file at a later position may depend on this one.
        latest = max(latest, file.used)
        yield file.used if marks_whole_prefixes else latest, file
