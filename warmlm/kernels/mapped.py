"""Keeps a model's packed weights in a file, and maps that file into memory.

A later start then packs nothing, processes that serve one model share one copy of it, and the system can drop the
pages that are not in use. The file has a header, each layer's panels, and then a checksum of each layer.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Protocol

from xxhash import xxh3_64_digest

from warmlm.errors import one_line
from warmlm.kernels.backend import WeightsKey, native
from warmlm.kernels.mapped_files import HEADER_BYTES, header_for, list_files, read_origin
from warmlm.kernels.packed import Weights
from warmlm.origin import Origin

log = logging.getLogger(__name__)

SMALLEST_FILE = 64 * 2**20  # a smaller model is packed in a moment
MOST_FILES = 8  # the one that was used longest ago makes room

_CHECKSUM_BYTES = 8
_CACHE_LINE = 64


class Mapping(Protocol):
    """A file in memory, as the compiled module has it."""

    def view(self) -> memoryview: ...


class Packer(Protocol):
    """One layer's unread weights, as the compiled module has them. It lets go of them once it has made `Weights`."""

    nbytes: int  # once packed
    format: int
    shape: tuple[int, int, int]

    def pack(self) -> Weights: ...
    def packed_bytes(self) -> bytes: ...
    def pack_into(self, mapping: Mapping, offset: int) -> Weights: ...
    def find_in(self, mapping: Mapping, offset: int) -> Weights: ...


def mapped_weights(
    packers: Sequence[Packer], key: WeightsKey, between_steps: Callable[[], None]
) -> list[Weights] | None:
    """Return the layers' weights in a mapped file, which is written first if need be.

    Return None for a small model, or if the disk has no room. The packers are then still unused.
    """
    file = _File(packers, key, between_steps)
    if file.size < SMALLEST_FILE:
        return None
    try:
        return file.read() or file.write()
    except OSError as error:
        log.warning("can't keep the packed weights in %s, so they stay in memory: %s", key.folder, one_line(error))
        return None


class _File:
    def __init__(self, packers: Sequence[Packer], key: WeightsKey, between_steps: Callable[[], None]) -> None:
        self._packers = packers
        self._origin = key.origin or Origin("unnamed", key.digest, key.digest)
        self._verify = key.verify
        self._between_steps = between_steps
        sizes = (-(-packer.nbytes // _CACHE_LINE) * _CACHE_LINE for packer in packers)
        *self._offsets, self._checksums_offset = accumulate(sizes, initial=HEADER_BYTES)
        self.size = self._checksums_offset + _CHECKSUM_BYTES * len(packers)
        layers = [(packer.format, packer.shape, packer.nbytes) for packer in packers]
        name = hashlib.sha256(repr((key.digest, layers)).encode()).hexdigest()[:32]
        self._path = key.folder / f"{name}.packed"

    def read(self) -> list[Weights] | None:
        """Return the weights in the file, or None if there is none that can be trusted."""
        try:
            with self._path.open("rb") as file:
                is_whole = os.fstat(file.fileno()).st_size == self.size
                mapping = native().Mapping(file.fileno(), self.size, writable=False) if is_whole else None
            origin = read_origin(self._path)
        except FileNotFoundError:
            return None
        if mapping is None or origin is None or not self._is_intact(mapping):
            log.warning("the packed weights in %s are damaged, so they are packed again", self._path)
            return None
        if not self._is_current(mapping):
            log.info("the packed weights in %s are out of date, so they are packed again", self._path)
            return None
        with suppress(OSError):  # a read-only cache still serves
            self._path.touch()
        return [packer.find_in(mapping, offset) for packer, offset in zip(self._packers, self._offsets, strict=True)]

    def write(self) -> list[Weights]:
        """Pack the layers into a new file. It gets its name only once it is whole, so a crash leaves nothing."""
        folder = self._path.parent
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path.unlink(missing_ok=True)
        for path in list_files(folder):
            with suppress(OSError):  # another process may be removing it
                if read_origin(path) is None:  # no load can use it
                    path.unlink()
        for path in list_files(folder)[: 1 - MOST_FILES]:
            path.unlink(missing_ok=True)
        if shutil.disk_usage(folder).free < 2 * self.size:
            raise OSError("they would take more than half of the free space")
        # It is read-only, since a process that maps a file dies if the file is cut short.
        with open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o400), "r+b") as file:
            # A write to a mapping can't report a full disk, so the space is claimed first.
            os.posix_fallocate(file.fileno(), 0, self.size)
            weights = self._fill(native().Mapping(file.fileno(), self.size, writable=True))
            self._verify()
            with suppress(OSError):  # another process may have been quicker, and the mapping works without a name
                _name_file(file.fileno(), self._path)
        return weights

    def _fill(self, mapping: Mapping) -> list[Weights]:
        mapping.view()[:HEADER_BYTES] = header_for(self._origin)
        weights = []
        for index, packer in enumerate(self._packers):
            weights.append(packer.pack_into(mapping, self._offsets[index]))
            self._checksum(mapping, index)[:] = xxh3_64_digest(self._panels(mapping, index))
            self._between_steps()
        return weights

    def _is_intact(self, mapping: Mapping) -> bool:
        for index in range(len(self._packers)):
            if self._checksum(mapping, index) != xxh3_64_digest(self._panels(mapping, index)):
                return False
            self._between_steps()
        return True

    def _is_current(self, mapping: Mapping) -> bool:
        """Pack the smallest layer of each format afresh, to notice a new layout, or weights quantised anew."""
        largest_first = sorted(enumerate(self._packers), key=lambda pair: -pair[1].nbytes)
        smallest = {packer.format: index for index, packer in largest_first}
        for index in smallest.values():
            if self._checksum(mapping, index) != xxh3_64_digest(self._packers[index].packed_bytes()):
                return False
        return True

    def _panels(self, mapping: Mapping, index: int) -> memoryview:
        return mapping.view()[self._offsets[index] :][: self._packers[index].nbytes]

    def _checksum(self, mapping: Mapping, index: int) -> memoryview:
        return mapping.view()[self._checksums_offset + index * _CHECKSUM_BYTES :][:_CHECKSUM_BYTES]


def _name_file(descriptor: int, path: Path) -> None:
    # Only with a folder's descriptor does Python call `linkat`, which can follow the link in /proc.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.link(f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=folder)
    finally:
        os.close(folder)
