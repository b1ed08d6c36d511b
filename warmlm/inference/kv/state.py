"""The caches of all of a model's layers for one sequence, and the layout that they follow."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
from mlx import nn
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache, make_prompt_cache

from warmlm.inference.kv.attention import KVLayer, LayerShape
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.layer import LayerCache, StateCache
from warmlm.inference.kv.quantized import QuantizedKVLayer
from warmlm.inference.kv.recurrent import RecurrentLayer, SlotShape, StateShape

# The bits of keys and of values, for each --kv-bits. An error in a key costs about 15 times what it does in a value.
_BITS = {4: (5, 4), 8: (8, 8)}


class UnquantizedCache(KVCache):
    """A KV cache that --kv-bits does not quantise. DFlash keeps its context in these."""


@dataclass(frozen=True)
class Layout:
    """What a model caches, layer by layer."""

    shapes: tuple[LayerShape, ...] = ()  # of the attention layers
    recurrent: bool = False
    known: bool = False  # if not, the model gets its own cache classes, and nothing is reused or undone
    slides: bool = False  # whether some layers attend only to a window
    states: tuple[StateShape, ...] = ()  # of the recurrent layers

    @property
    def row_bytes(self) -> int:
        """Return a token's size in the prefix cache. Only full attention counts: the rest goes in snapshots."""
        return sum(shape.row_bytes for shape in self.shapes if not shape.window)

    @property
    def needs_snapshots(self) -> bool:
        return self.recurrent or self.slides

    @property
    def window(self) -> int:
        """Return the widest sliding window, or 0."""
        return max((shape.window or 0 for shape in self.shapes), default=0)


@dataclass(frozen=True)
class Mark:
    """A point that a sequence can be rolled back to."""

    length: int
    recurrent: list[object]  # each recurrent layer's own mark


def _graph_layer(shape: LayerShape) -> KVLayer:
    return QuantizedKVLayer(shape) if shape.is_quantized else KVLayer(shape)


class SequenceCache:
    """The KV cache and recurrent state of one running sequence."""

    def __init__(
        self,
        model: nn.Module | None,
        layout: Layout,
        make_layer: Callable[[LayerShape], KVLayer] = _graph_layer,
        make_recurrent: Callable[[StateShape], StateCache] = RecurrentLayer,
    ) -> None:
        """`model` is needed only if the layout is unknown, to make its own caches."""
        self.layout = layout
        self.length = 0
        self.longest = 0  # the largest length so far, which the buffers still have room for
        self.layers = [make_layer(shape) for shape in layout.shapes]
        self.recurrent = [make_recurrent(shape) for shape in layout.states]
        self.foreign: list[object] = make_prompt_cache(model) if model is not None and not layout.known else []
        self.full = [layer for layer in self.layers if layer.shape.heads and not layer.shape.window]
        self.windows = [layer for layer in self.layers if layer.shape.window]
        self._all: list[LayerCache] = [*self.layers, *self.recurrent]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._all) + sum(array.nbytes for array in _arrays_held(self.foreign))

    @property
    def is_stacked(self) -> bool:
        """Return whether the sequence shares buffers with the others of a batch."""
        return any(layer.is_stacked for layer in self._all)

    def footprint(self, max_rows: int) -> Footprint:
        """Return the most memory that a sequence of a known layout takes."""
        return sum((layer.footprint(max_rows) for layer in self._all), Footprint(0, 0))

    def arrays(self) -> list[mx.array]:
        """Return the MLX arrays that must be evaluated after a pass."""
        return [array for layer in self._all for array in layer.arrays()] + _arrays_held(self.foreign)

    def reserve(self, count: int) -> None:
        for layer in self._all:
            layer.reserve(count)

    def move_to(self, length: int) -> None:
        self.length = length
        self.longest = max(self.longest, length)
        for layer in self._all:
            layer.move_to(length)

    def mark(self) -> Mark:
        """Note that the next tokens may be undone. A `rewind` or another `mark` must follow."""
        return Mark(self.length, [layer.mark() for layer in self.recurrent])

    def rewind(self, length: int, mark: Mark) -> None:
        """Undo the tokens past `length`. Recurrent layers may only be able to go all the way back to `mark`."""
        length = min(length, self.length)
        reached = [layer.roll_back(length, own) for layer, own in zip(self.recurrent, mark.recurrent, strict=True)]
        self.move_to(mark.length if None in reached else length)

    def unstack(self) -> None:
        """Stop sharing buffers with the other sequences of a batch."""
        for layer in self._all:
            layer.unstack()


def find_layout(caches: list[object], dtype: mx.Dtype | None, kv_bits: int | None = None) -> Layout:
    """Read the layout from mlx-lm's own caches after one token. `dtype` overrides the type of keys and values."""
    shapes = []
    states = []
    for cache in _leaves(caches):
        if _is_recurrent(cache):
            slots = (None if slot is None else SlotShape(slot.shape, slot.dtype) for slot in cache.cache)
            states.append(StateShape(tuple(slots)))
            continue
        shape = _attention_shape(cache, dtype)
        if shape is None:
            return Layout()
        shapes.append(_quantized(shape, kv_bits) if kv_bits and type(cache) is not UnquantizedCache else shape)
    slides = any(shape.window for shape in shapes)
    return Layout(tuple(shapes), bool(states), known=True, slides=slides, states=tuple(states))


def caches_with(model: nn.Module, layers: Iterator[object], states: Iterator[object] | None = None) -> list[object]:
    """Return the model's caches, with `layers` for its attention layers' and `states` for its recurrent layers'."""
    return [_swapped(cache, layers, states) for cache in make_prompt_cache(model)]


def _swapped(cache: object, layers: Iterator[object], states: Iterator[object] | None) -> object:
    # A recursive closure would be a reference cycle, and would keep the KV alive until garbage is collected.
    if isinstance(cache, CacheList):
        return CacheList(*(_swapped(each, layers, states) for each in cache.caches))
    if _is_attention(cache):
        return next(layers)
    return next(states) if states and _is_recurrent(cache) else cache


def _attention_shape(cache: KVCache, dtype: mx.Dtype | None) -> LayerShape | None:
    if not _is_attention(cache):
        return None
    if cache.keys is None:
        return LayerShape(0, 0, 0, mx.float16, None)
    if cache.offset != 1 or cache.keys.ndim != 4 or cache.keys.shape[:2] != cache.values.shape[:2]:
        return None
    window = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
    heads = cache.keys.shape[1]
    return LayerShape(heads, cache.keys.shape[3], cache.values.shape[3], dtype or cache.keys.dtype, window)


def _quantized(shape: LayerShape, kv_bits: int) -> LayerShape:
    """Return the shape at these bits, if its heads can be cut into groups."""
    if not all(size and size % 32 == 0 for size in shape.sizes):
        return shape
    key_bits, value_bits = _BITS[kv_bits]
    is_latent = shape.heads == 1 and shape.key_size != shape.value_size  # its values are keys too
    return replace(shape, bits=(key_bits, key_bits if is_latent else value_bits))


def _is_attention(cache: KVCache) -> bool:
    if type(cache) is RotatingKVCache:
        return not cache.keep
    return type(cache) in (KVCache, ChunkedKVCache, UnquantizedCache)


def _is_recurrent(cache: ArraysCache) -> bool:
    return type(cache) is ArraysCache and all(slot is None or isinstance(slot, mx.array) for slot in cache.cache)


def _leaves(caches: Iterable[object]) -> Iterator[ArraysCache | KVCache]:
    for cache in caches:
        if isinstance(cache, CacheList):
            yield from _leaves(cache.caches)
        elif cache is not None:
            yield cache


def _arrays_held(caches: list[object]) -> list[mx.array]:
    """Return every MLX array in caches of any class, found by walking their attributes."""
    found = []
    seen = set()
    waiting = list(caches)
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, nn.Module | type):
            continue
        seen.add(id(value))
        if isinstance(value, mx.array):
            found.append(value)
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
        else:
            waiting += getattr(value, "__dict__", {}).values()
            waiting += [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return found
