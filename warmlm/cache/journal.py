"""Rows that are kept beside a model's KV, and are only ever appended: what its drafter has learned.

They are files of the cache's own format, in a folder of their own. So the quota, `cache clear` and `rm` treat them as
they do conversations, and no later write brings back what those have deleted.
"""

import os
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from warmlm.cache import files, folder
from warmlm.cache.disk import DiskCache
from warmlm.cache.files import Header
from warmlm.cache.rows import Rows

_FILE_ROWS = 4096
_MOST_FILES = 512
_LARGEST_SHARE = 1 / 8  # of the budget, for one file, since conversations save more time for each byte
_STATE = "state"  # in place of a prefix's hash, for the one file that each append replaces


class Journal:
    def __init__(self, disk: DiskCache, kind: str, capacity: int) -> None:
        """`kind` names the rows' format. Only the latest `capacity` rows are kept."""
        self.disk = disk
        self._capacity = capacity
        self._identity = replace(disk.identity, backend=kind, arithmetic="", kv_bits=None, is_draft=True)
        self._folder = folder.model_folder(disk.root, self._identity)

    def read(self, width: int, state_bytes: int) -> Future[tuple[Rows, Rows | None]]:
        """Start reading the rows, the oldest first, and the state. Damaged files are left out."""
        return self.disk.on_reader(partial(self._read, width, state_bytes), lambda: None)

    def append(self, tokens: list[int], rows: Rows, state: Rows) -> None:
        """Start writing rows, each of which is about one token, and the `state` that goes with all rows so far."""
        for start in range(0, len(rows), _FILE_ROWS):
            part = slice(start, start + _FILE_ROWS)
            header = Header(self._identity, os.urandom(16).hex(), 0, tokens[part], rows.shape[1])
            self.disk.on_writer(partial(self._write, header, rows[part]))
        self.disk.on_writer(partial(self._write, Header(self._identity, _STATE, 0, [0], len(state)), state[None]))
        self.disk.on_writer(self._trim)

    # These run on the disk cache's threads.

    def _files(self) -> list[tuple[Path, Header]]:
        """Return the files, the newest first."""
        found = sorted(folder.read_headers(self._folder), key=lambda each: -each[0].used)
        return [(file.path, header) for file, header in found if header.identity.digest == self._identity.digest]

    def _read(self, width: int, state_bytes: int) -> tuple[Rows, Rows | None]:
        parts = [np.empty((0, width), np.uint8)]
        state = None
        for path, header in self._files():
            with suppress(OSError, files.BadFile):
                if header.prefix == _STATE and header.width == state_bytes:
                    state = files.read(path, header)[0]
                elif header.width == width and sum(map(len, parts)) < self._capacity:
                    parts.append(files.read(path, header))
        return np.concatenate(parts[::-1]), state

    def _write(self, header: Header, rows: Rows) -> None:
        path = self._folder / header.file_name
        self.disk.quota.delete(path)
        if files.file_bytes(header) <= self.disk.tree.budget * _LARGEST_SHARE:
            with suppress(OSError):  # the cache warns of a disk that can't be written
                self.disk.write_file(path, header, rows)

    def _trim(self) -> None:
        rows = 0
        for number, (path, header) in enumerate(self._files()):
            if header.prefix != _STATE and (rows >= self._capacity or number >= _MOST_FILES):
                self.disk.quota.delete(path)
            rows += len(header.tokens)
