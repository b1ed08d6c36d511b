"""Keeps a model's packed weights in a file, and maps that file into memory.

A later start then packs nothing, processes that serve one model share one copy of it, and the system can drop the
pages that are not in use. The file has a header, the panels of the dense layers, the panels of the experts, a checksum
of each matrix, and last a checksum of the layout.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from threading import Thread
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from warmlm.errors import one_line
from warmlm.kernels.backend import WeightsKey, native
from warmlm.kernels.mapped_files import HEADER_BYTES, header_for, list_files, read_origin
from warmlm.kernels.packed import Weights
from warmlm.origin import Origin

log = logging.getLogger("warmlm")

SMALLEST_FILE = 64 * 2**20  # a smaller model is packed in a moment
MOST_FILES = 8  # the one that was used longest ago makes room

_CHECKSUM_BYTES = 8
_CACHE_LINE = 64


class Mapping(Protocol):
    """A file in memory, as the compiled module has it."""

    def view(self) -> memoryview: ...
    def release(self, offset: int, nbytes: int) -> None: ...


class Packer(Protocol):
    """One layer's unread weights, as the compiled module has them. It lets go of them once it has made `Weights`."""

    nbytes: int  # once packed
    format: int
    shape: tuple[int, int, int]

    def pack(self) -> Weights: ...
    def packed_bytes(self) -> bytes: ...
    def layout_sample(self) -> bytes: ...
    def pack_matrix(self, arrays: list[NDArray[np.uint8]], panels: NDArray[np.uint8]) -> None: ...
    def streamed(self, supply: object, part: int, memory: NDArray[np.uint8], offsets: NDArray[np.int64]) -> Weights: ...
    def pack_into(self, mapping: Mapping, offset: int) -> Weights: ...
    def find_in(self, mapping: Mapping, offset: int) -> Weights: ...


class PackedFile:
    """One model's file. `mapped` are the layers to map, and `streamed` are experts that are read as they are needed.

    The experts come last in either case, so one file serves a model at any memory limit.
    """

    def __init__(
        self, mapped: Sequence[Packer], streamed: Sequence[Packer], key: WeightsKey, between_steps: Callable[[], None]
    ) -> None:
        self._packers = [*mapped, *streamed]
        self._mapped = len(mapped)
        self._origin = key.origin or Origin("unnamed", key.digest, key.digest)
        self._verify = key.verify
        self._between_steps = between_steps
        sizes = (-(-packer.nbytes // _CACHE_LINE) * _CACHE_LINE for packer in self._packers)
        self._offsets = list(accumulate(sizes, initial=HEADER_BYTES))
        self._first_matrices = list(accumulate((packer.shape[0] for packer in self._packers), initial=0))
        self._checksums = b""
        self.size = self._offsets[-1] + _CHECKSUM_BYTES * (self._first_matrices[-1] + 1)
        layers = [(packer.format, packer.shape, packer.nbytes) for packer in self._packers]
        name = hashlib.sha256(repr((key.digest, layers)).encode()).hexdigest()[:32]
        self.path = key.folder / f"{name}.packed"

    def open(self) -> list[Weights] | None:
        """Return the weights of the mapped layers. The file is written first if need be.

        Return None for a small model, or if the disk has no room. The packers are then still unused.
        """
        if self.size < SMALLEST_FILE:
            return None
        try:
            mapping = self._read() or self._write()
        except OSError as error:
            log.warning("can't keep the packed weights in %s: %s", self.path.parent, one_line(error))
            return None
        return [self._packers[layer].find_in(mapping, self._offsets[layer]) for layer in range(self._mapped)]

    def places_of(self, packer: Packer) -> tuple[int, bytes]:
        """Return the offset of a layer's first matrix, and its matrices' checksums end to end."""
        layer = self._packers.index(packer)
        return self._offsets[layer], self._checksum(layer)

    def _read(self) -> Mapping | None:
        """Map the file, or return None if there is none that can be trusted."""
        try:
            with self.path.open("rb") as file:
                mapping = self._map(file) if os.fstat(file.fileno()).st_size == self.size else None
            origin = read_origin(self.path)
        except FileNotFoundError:
            return None
        if mapping is None or origin is None or not self._is_intact(mapping):
            log.warning("the packed weights in %s are out of date or damaged, so they are packed again", self.path)
            return None
        if not self._is_current():
            log.info("the packed weights in %s are out of date, so they are packed again", self.path)
            return None
        with suppress(OSError):  # a read-only cache still serves
            self.path.touch()
        return mapping

    def _map(self, file: BinaryIO) -> Mapping:
        """Read the checksums, and map the layers that stay in memory."""
        self._checksums = os.pread(file.fileno(), self.size - self._offsets[-1], self._offsets[-1])
        mapping: Mapping = native().Mapping(file.fileno(), self._offsets[self._mapped], writable=False)
        return mapping

    def _write(self) -> Mapping:
        """Pack the layers into a new file. It gets its name only once it is whole, so a crash leaves nothing."""
        folder = self.path.parent
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        self.path.unlink(missing_ok=True)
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
            mapping: Mapping = native().Mapping(file.fileno(), self.size, writable=True)
            self._fill(mapping)
            self._verify()
            with suppress(OSError):  # another process may have been quicker, and the mapping works without a name
                _name_file(file.fileno(), self.path)
            return mapping if self._mapped == len(self._packers) else self._map(file)

    def _fill(self, mapping: Mapping) -> None:
        mapping.view()[:HEADER_BYTES] = header_for(self._origin)
        checksums = []
        for layer, packer in enumerate(self._packers):
            packer.pack_into(mapping, self._offsets[layer])
            checksums.append(self._checksum_in(mapping, layer))
            if self._mapped < len(self._packers):
                mapping.release(self._offsets[layer], packer.nbytes)
            self._between_steps()
        self._checksums = b"".join([*checksums, self._layout_checksum()])
        mapping.view()[self._offsets[-1] :] = self._checksums

    def _is_intact(self, mapping: Mapping) -> bool:
        """Verify the mapped layers, on as many threads as the kernels have. Streamed ones are verified when read."""
        layers = iter(range(self._mapped))
        intact = []

        def verify(between_steps: Callable[[], None] = lambda: None) -> None:
            for layer in layers:
                intact.append(self._checksum_in(mapping, layer) == self._checksum(layer))
                between_steps()

        threads = [Thread(target=verify, daemon=True) for _ in range(native().thread_count() - 1)]
        for thread in threads:
            thread.start()
        verify(self._between_steps)
        for thread in threads:
            thread.join()
        return sum(intact) == self._mapped

    def _is_current(self) -> bool:
        """Notice a new layout, or weights that were quantised anew from the same files."""
        if self._checksums[-_CHECKSUM_BYTES:] != self._layout_checksum():
            return False
        single = [layer for layer, packer in enumerate(self._packers) if packer.shape[0] == 1]
        largest_first = sorted(single, key=lambda layer: -self._packers[layer].nbytes)
        smallest = {self._packers[layer].format: layer for layer in largest_first}
        return not self._origin.quantize or all(
            self._checksum(layer) == xxh3_64_digest(self._packers[layer].packed_bytes()) for layer in smallest.values()
        )

    def _layout_checksum(self) -> bytes:
        one_of_each_format = {packer.format: packer for packer in self._packers}
        return xxh3_64_digest(b"".join(packer.layout_sample() for packer in one_of_each_format.values()))

    def _spans(self, layer: int) -> list[tuple[int, int]]:
        """Return where each of a layer's matrices starts and ends."""
        packer = self._packers[layer]
        start = self._offsets[layer]
        return list(pairwise(range(start, start + packer.nbytes + 1, packer.nbytes // packer.shape[0])))

    def _checksum_in(self, mapping: Mapping, layer: int) -> bytes:
        return b"".join(xxh3_64_digest(mapping.view()[start:end]) for start, end in self._spans(layer))

    def _checksum(self, layer: int) -> bytes:
        """Return the stored checksums of a layer's matrices, end to end."""
        first, end = self._first_matrices[layer : layer + 2]
        return self._checksums[first * _CHECKSUM_BYTES : end * _CHECKSUM_BYTES]


def _name_file(descriptor: int, path: Path) -> None:
    # Only with a folder's descriptor does Python call `linkat`, which can follow the link in /proc.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.link(f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=folder)
    finally:
        os.close(folder)
