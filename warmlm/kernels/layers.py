"""Moves a model's weights into our kernels' layout, by swapping the class of each layer that has them."""

import logging
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from warmlm.kernels.formats import FLOAT_MODES, Source, UnsupportedFormat, source_of
from warmlm.kernels.packed import PARTS, REPLACEMENTS, Storage, Weights

log = logging.getLogger(__name__)


def repack(
    model: nn.Module, tier: Any, rehearse: Callable[[], object], between_steps: Callable[[], None] = lambda: None
) -> int:
    """Pack the model's layers for `tier`, and return the bytes that they take.

    `rehearse` builds, and does not evaluate, the graphs that the model will run. `between_steps` is called after
    each layer. With lazily loaded weights, each layer is read, packed and freed in turn, so there is never a second
    copy of the model.
    """
    layers = _layers_with_weights(model)
    left_to_mlx: dict[str, str] = {}  # the reason for each layer
    sources: dict[str, Source] = {}
    for path, layer in layers.items():
        try:
            sources[path] = _adopt(layer)
        except UnsupportedFormat as error:
            left_to_mlx[path] = str(error)
    model.set_dtype(mx.float32)
    rehearse()

    packed_bytes = 0
    for path in list(sources):
        layer = layers[path]
        if layer.storage.written_by_model:  # a packed copy would go stale
            _restore(layer)
            left_to_mlx[path] = "the model changes its weights as it runs"
            continue
        packed = pack(tier, sources.pop(path))
        _install(layer.storage, packed)
        packed_bytes += packed.nbytes
        between_steps()
    _warn_of(left_to_mlx)
    return packed_bytes


def pack(tier: Any, source: Source) -> Weights:
    """Read one layer's weights, and pack them."""
    arrays = (source.weight, source.scales, source.biases)
    packed: Weights = tier.pack(source.format.index, source.columns, *arrays, source.gains())
    return packed


def pack_floats(tier: Any, weight: mx.array) -> Weights:
    """Pack a float matrix, or a stack of them, that belongs to no layer."""
    holder = nn.Module()
    holder.weight = weight
    return pack(tier, source_of(holder))


def _layers_with_weights(model: nn.Module) -> dict[str, nn.Module]:
    """Return each layer once, by its path. They are in running order, which keeps a pass's reads sequential."""
    kinds = tuple(REPLACEMENTS)
    found = {id(layer): (path, layer) for path, layer in reversed(model.named_modules()) if isinstance(layer, kinds)}
    return {path: layer for path, layer in found.values() if "weight" in layer and layer["weight"].size}


def _adopt(layer: nn.Module) -> Source:
    """Take a layer's weights out of it, and give it the class that will call the kernels."""
    if type(layer) not in REPLACEMENTS:
        raise UnsupportedFormat(f"its class, {type(layer).__name__}, has arithmetic of its own")
    source = source_of(layer)
    originals = {name: layer.pop(name) for name in PARTS if layer.get(name) is not None}
    layer.storage = Storage(type(layer), originals, source.count, source.rows, source.columns)
    layer.__class__ = REPLACEMENTS[type(layer)]
    return source


def _restore(layer: nn.Module) -> None:
    layer.__class__ = layer.storage.kind
    dict.update(layer, layer.storage.originals)


def _install(storage: Storage, packed: Weights) -> None:
    storage.packed = packed
    weight = storage.originals["weight"]
    if not storage.read_by_model:
        storage.originals = {}
    elif weight.dtype in FLOAT_MODES:  # models read the type of their activations from here
        storage.originals["weight"] = weight.astype(mx.float32)


def _warn_of(left_to_mlx: dict[str, str]) -> None:
    for reason in dict.fromkeys(left_to_mlx.values()):
        first, *others = (path for path, own in left_to_mlx.items() if own == reason)
        more = f" (and {len(others)} more like it)" if others else ""
        log.warning("the layer %s%s runs on stock MLX, which is far slower: %s", first, more, reason)
