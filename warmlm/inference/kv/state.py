"""All that a model remembers of one sequence, and how that becomes the cache's rows and snapshots."""

import copy
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache, make_prompt_cache

from warmlm.cache.rows import Rows, allocate
from warmlm.inference.kv.attention import KVLayer, LayerShape, from_bytes, to_bytes


@dataclass(frozen=True)
class Layout:
    shapes: tuple[LayerShape, ...] = ()
    recurrent: bool = False
    known: bool = False  # if not, the model gets its own cache classes, and nothing is reused or undone
    slides: bool = False  # whether some layers see only a window

    @property
    def row_bytes(self) -> int:
        """Only full attention is kept token by token. The other layers go in snapshots."""
        return sum(shape.row_bytes for shape in self.shapes if not shape.window)

    @property
    def needs_snapshots(self) -> bool:
        return self.recurrent or self.slides


def find_layout(caches: list[Any], dtype: mx.Dtype | None) -> Layout:
    """From mlx-lm's own caches after one token. `dtype` overrides the model's type for keys and values."""
    shapes, recurrent = [], False
    for cache in _leaves(caches):
        if type(cache) is ArraysCache and all(part is None or isinstance(part, mx.array) for part in cache.cache):
            recurrent = True
        elif not _is_attention(cache):
            return Layout()
        elif cache.keys is None:
            shapes.append(LayerShape(0, 0, 0, mx.float16, None))
        elif cache.offset == 1 and cache.keys.ndim == 4 and cache.keys.shape[:2] == cache.values.shape[:2]:
            sizes = (cache.keys.shape[1], cache.keys.shape[3], cache.values.shape[3])
            shapes.append(LayerShape(*sizes, dtype or cache.keys.dtype, getattr(cache, "max_size", None)))
        else:
            return Layout()
    return Layout(tuple(shapes), recurrent, known=True, slides=any(shape.window for shape in shapes))


def caches_with(model: Any, layers: Iterator[Any]) -> list[Any]:
    """The model's caches, with ours in the place of each attention layer's."""
    return [_swapped(cache, layers) for cache in make_prompt_cache(model)]


def _swapped(cache: Any, layers: Iterator[Any]) -> Any:
    """Not a closure: one that calls itself is a reference cycle, and would keep the KV until a collection."""
    if type(cache) is CacheList:
        return CacheList(*(_swapped(each, layers) for each in cache.caches))
    return next(layers) if _is_attention(cache) else cache


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def _is_attention(cache: Any) -> bool:
    return type(cache) is KVCache or (type(cache) is RotatingKVCache and not cache.keep)


def _leaves(caches: Any) -> Iterator[Any]:
    for cache in caches:
        if type(cache) is CacheList:
            yield from _leaves(cache.caches)
        elif cache is not None:
            yield cache


@dataclass(frozen=True)
class Mark:
    length: int
    recurrent: list[list[mx.array | None]]


class SequenceCache:
    def __init__(self, model: Any, layout: Layout, make_layer: Callable[[LayerShape], KVLayer]) -> None:
        self.layout = layout
        self.length = self.longest = 0
        self.layers = [make_layer(shape) for shape in layout.shapes]
        self.caches = caches_with(model, iter(self.layers)) if layout.known else make_prompt_cache(model)
        self._full = [layer for layer in self.layers if layer.shape.heads and not layer.shape.window]
        self._windows = [layer for layer in self.layers if layer.shape.window]
        self._recurrent = [cache for cache in _leaves(self.caches) if type(cache) is ArraysCache]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers) + self.recurrent_bytes

    @property
    def recurrent_bytes(self) -> int:
        return sum(cache.nbytes for cache in self._recurrent)

    def arrays(self) -> list[mx.array]:
        return arrays_in([cache.state for cache in _leaves(self.caches)])

    def reserve(self, count: int, *, windows: bool = True) -> None:
        for layer in self.layers if windows else self._full:
            layer.reserve(count)

    def move_to(self, length: int) -> None:
        self.length, self.longest = length, max(self.longest, length)
        for layer in self.layers:
            layer.offset = length

    def mark(self) -> Mark:
        # New handles to the same immutable data: a model may assign into the old ones.
        return Mark(self.length, [[copy.copy(part) for part in cache.cache] for cache in self._recurrent])

    def rewind(self, length: int, mark: Mark) -> None:
        """Undoes the tokens past `length`. Recurrent layers can only go all the way back, to `mark`."""
        if self.length > length:
            for cache, parts in zip(self._recurrent, mark.recurrent, strict=True):
                cache.cache = parts
            self.move_to(mark.length if self._recurrent else length)

    def rows(self, start: int, end: int) -> Rows:
        rows = allocate(end - start, self.layout.row_bytes)
        for layer, columns in _by_layer(self._full, rows):
            layer.read(start, end, columns)
        return rows

    def snapshot(self) -> Rows:
        """One row: a header's length and JSON, the recurrent arrays, and the windows' rows."""
        arrays = [part for cache in self._recurrent for part in cache.cache]
        types = [None if part is None else (str(part.dtype).rpartition(".")[2], part.shape) for part in arrays]
        header = json.dumps(types).encode()
        parts = [np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)]
        parts += [to_bytes(part.reshape(-1)) for part in arrays if part is not None]
        for layer in self._windows:
            parts.append(allocate(self.length - layer.first_visible, layer.shape.row_bytes))
            layer.read(layer.first_visible, self.length, parts[-1])
        row = allocate(1, sum(part.size for part in parts))
        np.concatenate([part.reshape(-1) for part in parts], out=row[0])
        return row

    def restore(self, kept: int, parts: list[Rows], snapshot: Rows | None, room: int) -> None:
        """Becomes the state after all of `parts`. Its first `kept` positions are those already, and stay.

        It empties `parts`, so that what the cache does not hold is freed as it is copied.
        """
        self.move_to(kept)
        self.reserve(room - kept, windows=False)
        end = 0
        while parts:
            rows = parts.pop(0)
            start, end = end, end + len(rows)
            for layer, columns in _by_layer(self._full, rows[max(0, kept - start) :]) if end > kept else ():
                layer.write(columns)
        self.move_to(end)
        if snapshot is not None:
            self._restore_snapshot(snapshot[0])

    def _restore_snapshot(self, data: Rows) -> None:
        def take(count: int) -> Rows:
            nonlocal data
            taken, data = data[:count], data[count:]
            return taken

        def array(name: str, shape: list[int]) -> mx.array:
            dtype = mx.bool_ if name == "bool" else getattr(mx, name)
            return from_bytes(take(math.prod(shape) * dtype.size), dtype).reshape(shape)

        types = iter(json.loads(take(int.from_bytes(take(8).tobytes(), "little")).tobytes()))
        for cache in self._recurrent:
            cache.cache = [array(*kind) if (kind := next(types)) else None for _ in cache.cache]
        for layer in self._windows:
            first = layer.first_visible
            layer.base = layer.offset = first
            count, width = self.length - first, layer.shape.row_bytes
            layer.write(take(count * width).reshape(count, width))


def _by_layer(layers: list[KVLayer], rows: Rows) -> Iterator[tuple[KVLayer, Rows]]:
    column = 0
    for layer in layers:
        yield layer, rows[:, column : (column := column + layer.shape.row_bytes)]
