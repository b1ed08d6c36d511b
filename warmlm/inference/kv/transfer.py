"""Copies a sequence's caches out to the prefix cache's rows and snapshots, and back in.

docs/cache.md describes the bytes.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import mlx.core as mx
import numpy as np

from warmlm.cache.rows import MemorySegment, Rows, allocate
from warmlm.inference.kv.arrays import Array, as_bytes, dtype_name, dtype_named
from warmlm.inference.kv.attention import KVLayer
from warmlm.inference.kv.layer import StoredArray
from warmlm.inference.kv.state import SequenceCache

_STAGED_BYTES = 512 * 2**20  # past this, an export waits for the device, to bound the memory that it takes
_IMPORT_STEPS = 8  # an import is evaluated in this many steps, so that it never holds a second copy of the whole
_IMPORT_STEP_BYTES = 4 * 2**20  # or in fewer, of at least this size
_LENGTH_BYTES = 8  # of the number that a snapshot starts with


@dataclass(frozen=True)
class _Copy:
    """A pending copy to host memory. The source is split along its first axis among `targets`."""

    source: Array
    targets: list[Rows]


class Export:
    """Copies parts of a sequence's caches out with one asynchronous evaluation.

    `rows` and `snapshot` return buffers that are still empty. Call `start` before the sequence's next pass.
    The buffers are filled when `finish` returns.
    """

    def __init__(self, state: SequenceCache) -> None:
        self._state: SequenceCache | None = state
        self._run: list[Rows] = []  # buffers for consecutive positions, which one slice of each layer will fill
        self._run_end = 0
        self._copies: list[_Copy] = []
        self._staged_bytes = 0

    def rows(self, start: int, end: int) -> Rows:
        """Return a buffer for the full-attention layers' rows from `start` to `end`."""
        assert self._state
        if start != self._run_end:
            self._stage_run()
        if self._staged_bytes > _STAGED_BYTES:
            self.finish()
        rows = allocate(end - start, self._state.layout.row_bytes)
        self._run.append(rows)
        self._run_end = end
        self._staged_bytes += rows.nbytes
        return rows

    def rows_of(self, layers: list[KVLayer], start: int, end: int) -> Rows:
        """Return a buffer for the rows of any layers. For a sliding layer, they must be from the latest pass."""
        rows = allocate(end - start, sum(layer.shape.row_bytes for layer in layers))
        self._stage_rows(layers, end, [rows])
        return rows

    def snapshot(self, since: int = 0) -> Rows:
        """Return a buffer for the recurrent state, and for the sliding layers' rows from position `since` on."""
        state = self._state
        assert state
        arrays = [array for layer in state.recurrent for array in layer.export_state()]
        described = [None if array is None else (dtype_name(array), array.shape) for array in arrays]
        header = json.dumps(described).encode()
        prefix = np.frombuffer(len(header).to_bytes(_LENGTH_BYTES, "little") + header, np.uint8)
        flat = [prefix, *(array.reshape(-1) for array in arrays if array is not None)]
        counts = [state.length - _first_kept(layer, state.length, since) for layer in state.windows]
        window_bytes = sum(count * layer.shape.row_bytes for count, layer in zip(counts, state.windows, strict=True))
        row = allocate(1, sum(array.nbytes for array in flat) + window_bytes)
        cursor = _Cursor(row[0])
        for array in flat:
            if array.size:
                self._copies.append(_Copy(as_bytes(array), [cursor.take(array.nbytes)]))
        for count, layer in zip(counts, state.windows, strict=True):
            self._stage_rows([layer], state.length, [cursor.take_rows(count, layer.shape.row_bytes)])
        return row

    def start(self) -> None:
        """Start the copies on the device, behind the passes that are running there."""
        self._stage_run()
        self._state = None
        sources = self._device_sources()
        if sources:
            mx.async_eval(sources)

    def finish(self) -> None:
        """Wait for the device if it is not done yet, and fill the buffers."""
        self._stage_run()
        sources = self._device_sources()
        if sources:
            mx.eval(sources)
        while self._copies:
            copy = self._copies.pop()
            source = np.asarray(copy.source)
            first = 0
            for target in copy.targets:
                target[:] = source[first : first + len(target)]
                first += len(target)
        self._staged_bytes = 0

    def _device_sources(self) -> list[mx.array]:
        return [copy.source for copy in self._copies if isinstance(copy.source, mx.array)]

    def _stage_run(self) -> None:
        if self._run and self._state:
            self._stage_rows(self._state.full, self._run_end, self._run)
        self._run = []

    def _stage_rows(self, layers: list[KVLayer], end: int, buffers: list[Rows]) -> None:
        """Plan to fill `buffers` with the layers' rows, side by side, for the positions that lead up to `end`."""
        count = sum(map(len, buffers))
        column = 0
        for layer in layers if count else ():
            for part in layer.export_rows(end - count, end):
                width = part.nbytes // count
                if width:
                    shape = (-1, part.shape[1], width // part.shape[1])
                    targets = [rows[:, column : column + width].reshape(shape) for rows in buffers]
                    self._copies.append(_Copy(as_bytes(part), targets))
                column += width


def import_rows(state: SequenceCache, parts: list[Rows], room: int) -> None:
    """Append `parts` to the full-attention layers, with room for `room` tokens in all.

    The list is emptied, so that rows which were read from disk are freed as they are copied.
    """
    length = state.length + sum(map(len, parts))
    for layer in state.full:
        layer.reserve(max(room, length) - state.length)
    step_bytes = max(_IMPORT_STEP_BYTES, sum(rows.nbytes for rows in parts) // _IMPORT_STEPS)
    staged_bytes = 0
    parts.reverse()
    while parts:
        staged_bytes += parts[-1].nbytes
        _import_part(state.full, parts.pop())
        if staged_bytes >= step_bytes and parts:
            mx.eval([layer.arrays() for layer in state.full])
            staged_bytes = 0
    state.move_to(length)


def import_snapshots(state: SequenceCache, snapshots: list[tuple[int, MemorySegment]]) -> None:
    """Restore the recurrent and sliding layers, from snapshots and their positions in ascending order.

    The last is at the state's length. The earlier ones supply the part of the window that it lacks.
    """
    for layer in state.windows:
        first = _first_kept(layer, state.length, 0)
        layer.restart_at(first)
        layer.reserve(state.length - first)
    for position, snapshot in snapshots:
        cursor = _Cursor(snapshot.rows[0])
        arrays = iter(_stored_arrays(cursor))
        if position == state.length:
            _import_states(state, arrays)
        for layer in state.windows:
            first = _first_kept(layer, position, snapshot.since)
            rows = cursor.take_rows(position - first, layer.shape.row_bytes)
            if layer.offset < position:
                layer.import_rows(rows[layer.offset - first :])
    state.move_to(state.length)


def _import_states(state: SequenceCache, arrays: Iterator[StoredArray | None]) -> None:
    for layer, shape in zip(state.recurrent, state.layout.states, strict=True):
        layer.import_state(list(islice(arrays, len(shape.slots))))


def _import_part(layers: list[KVLayer], rows: Rows) -> None:
    column = 0
    for layer in layers:
        layer.import_rows(rows[:, column : column + layer.shape.row_bytes])
        column += layer.shape.row_bytes


def _first_kept(layer: KVLayer, position: int, since: int) -> int:
    """Return the first position of a sliding layer that a snapshot at `position` holds."""
    assert layer.shape.window
    return max(since, position - layer.shape.window + 1)


def _stored_arrays(cursor: "_Cursor") -> list[StoredArray | None]:
    header_bytes = int.from_bytes(cursor.take(_LENGTH_BYTES).tobytes(), "little")
    arrays: list[StoredArray | None] = []
    for described in json.loads(cursor.take(header_bytes).tobytes()):
        if described is None:
            arrays.append(None)
            continue
        name, shape = described
        arrays.append(StoredArray(name, tuple(shape), cursor.take(math.prod(shape) * dtype_named(name).size)))
    return arrays


class _Cursor:
    """Hands out consecutive views of a snapshot's bytes."""

    def __init__(self, data: Rows) -> None:
        self._rest = data

    def take(self, nbytes: int) -> Rows:
        taken = self._rest[:nbytes]
        self._rest = self._rest[nbytes:]
        return taken

    def take_rows(self, count: int, width: int) -> Rows:
        return self.take(count * width).reshape(count, width)
