"""Streams experts to our CPU kernels, from the file of packed weights or else from the checkpoint.

src/weights/supply.h is the other side.
"""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

import numpy as np
from xxhash import xxh3_64_digest

from warmlm.kernels.backend import native
from warmlm.kernels.experts.stored import DirectReader, room_for
from warmlm.kernels.experts.streaming import Streaming
from warmlm.kernels.mapped import PackedFile, Packer
from warmlm.kernels.packed import Weights


def streamed_weights(streaming: Streaming, packers: list[list[Packer]], file: PackedFile | None) -> list[Weights]:
    """Return the weights of each block's layers, end to end. Without a file, experts are packed as they are read."""
    slots = _SlotsFromFile(streaming, packers, file) if file else _SlotsFromCheckpoint(streaming, packers)
    streaming.open(slots)
    streaming.is_packed_on_reading = not file
    weights = []
    for block, parts in enumerate(packers):
        supplier = _Supplier(streaming, block)
        slots.suppliers.append(supplier)
        supply = native().Supply(supplier)
        for part, packer in enumerate(parts):
            weights.append(packer.streamed(supply, part, slots.memory, slots.offsets[block][part]))
    return weights


class _Supplier:
    """One block, as the kernels call it."""

    def __init__(self, streaming: Streaming, block: int) -> None:
        self._cache = streaming.cache
        self._let_others_run = streaming.let_others_run
        self._block = block

    def request(self, uses: list[int], guesses: list[int]) -> None:
        self._cache.request(self._block, uses, guesses)
        self._let_others_run()

    def deliver(self, uses: list[int], parts: list[int]) -> Iterator[list[int] | None]:
        yield from self._cache.deliver(self._block, uses, parts)
        if self._cache.error:
            yield None


class _Slots:
    """One region of memory, whose pages exist only while they hold an expert."""

    def __init__(self, streaming: Streaming, packers: list[list[Packer]]) -> None:
        self._packers = packers
        rooms = [[room_for(_matrix_bytes(packer)) for packer in parts] for parts in packers]
        self._starts = [list(accumulate(block, initial=0)) for block in rooms]  # of each part, in a slot
        self.slot_bytes = -(-max(map(sum, rooms)) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._region = mmap.mmap(-1, self.slot_bytes * streaming.most_slots(self.slot_bytes), mmap.MAP_PRIVATE)
        with suppress(OSError):  # a kernel without huge pages refuses
            self._region.madvise(mmap.MADV_HUGEPAGE)
        self.memory = np.frombuffer(self._region, np.uint8)
        self.offsets = [[np.zeros(packer.shape[0], np.int64) for packer in parts] for parts in packers]
        self.suppliers: list[_Supplier] = []  # kept alive for the kernels

    def free(self, slot: int) -> None:
        with suppress(OSError):  # or the kernel would in time fill the hole again, to make a huge page
            self._region.madvise(mmap.MADV_NOHUGEPAGE)
        self._region.madvise(mmap.MADV_DONTNEED, slot * self.slot_bytes, self.slot_bytes)

    def _start_of(self, slot: int, block: int, part: int) -> int:
        return slot * self.slot_bytes + self._starts[block][part]


class _SlotsFromFile(_Slots):
    def __init__(self, streaming: Streaming, packers: list[list[Packer]], file: PackedFile) -> None:
        super().__init__(streaming, packers)
        self._path = file.path
        self._places = [[file.places_of(packer) for packer in parts] for parts in packers]
        self._verified = [[np.zeros(packer.shape[0], bool) for packer in parts] for parts in packers]
        self._reader = DirectReader({file.path})

    def read(self, slot: int, block: int, expert: int, part: int) -> int:
        first, checksums = self._places[block][part]
        nbytes = _matrix_bytes(self._packers[block][part])
        start = self._start_of(slot, block, part)
        start += self._reader.read_into(self.memory[start:], self._path, first + expert * nbytes, nbytes)
        if not self._verified[block][part][expert]:
            found = xxh3_64_digest(self.memory[start : start + nbytes].data)
            if not checksums.startswith(found, expert * len(found)):
                self._path.unlink(missing_ok=True)  # so that the next load packs it again
                raise OSError("its packed weights are damaged")
            self._verified[block][part][expert] = True
        self.offsets[block][part][expert] = start
        return nbytes


class _SlotsFromCheckpoint(_Slots):
    def __init__(self, streaming: Streaming, packers: list[list[Packer]]) -> None:
        super().__init__(streaming, packers)
        self._stored = [[streaming.stored(layer) for layer in block] for block in streaming.blocks]
        self._reader = DirectReader({path for block in self._stored for part in block for path in part.paths()})

    def read(self, slot: int, block: int, expert: int, part: int) -> int:
        packer = self._packers[block][part]
        matrices = [experts[expert] for experts in self._stored[block][part].matrices.values()]
        start = self._start_of(slot, block, part)
        packer.pack_matrix(list(map(self._reader.read_rows, matrices)), self.memory[start:][: _matrix_bytes(packer)])
        self.offsets[block][part][expert] = start
        return sum(matrix.span for matrix in matrices)


def _matrix_bytes(packer: Packer) -> int:
    return packer.nbytes // packer.shape[0]
