"""Moves a model's weights into our kernels' layout, by swapping the class of each layer that has them."""

import logging
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from warmlm.errors import StartupError
from warmlm.kernels.backend import WeightsKey, native
from warmlm.kernels.experts.packed import streamed_weights
from warmlm.kernels.experts.streaming import Streaming
from warmlm.kernels.formats import FLOAT_MODES, Source, UnsupportedFormat, source_of
from warmlm.kernels.mapped import PackedFile, Packer
from warmlm.kernels.packed import PARTS, REPLACEMENTS, PackedExperts, Storage, Weights

log = logging.getLogger("warmlm")


def repack(
    model: nn.Module,
    tier: Any,
    rehearse: Callable[[], object],
    between_steps: Callable[[], None] = lambda: None,
    key: WeightsKey | None = None,
    may_round: bool = False,
    streaming: Streaming | None = None,
) -> int:
    """Pack the model's layers for `tier`, and return the bytes that they take.

    `rehearse` builds, and does not evaluate, the graphs that the model will run. `between_steps` is called after
    each layer. With a `key`, the packed weights are kept in a file and mapped. If the weights were loaded lazily,
    each layer is read, packed and freed in turn, so there is never a second copy of the model. With `may_round`,
    layers of floats are multiplied as int16 where that is quicker. With `streaming`, the experts stay on disk, and
    their bytes are not counted.
    """
    layers = _layers_with_weights(model)
    left_to_mlx: dict[str, str] = {}  # the reason for each layer
    packers: dict[str, Packer] = {}
    for path, layer in layers.items():
        try:
            packers[path] = _adopt(layer, tier, may_round)
        except UnsupportedFormat as error:
            left_to_mlx[path] = str(error)
    model.set_dtype(mx.float32)
    rehearse()
    for path in list(packers):
        if layers[path].storage.written_by_model:  # a packed copy would go stale
            del packers[path]
            _restore(layers[path])
            left_to_mlx[path] = "the model changes its weights as it runs"
        else:
            _drop_originals(layers[path].storage)
    _warn_of(left_to_mlx)

    packers = dict(sorted(packers.items(), key=lambda entry: isinstance(layers[entry[0]], PackedExperts)))
    if streaming:
        packers, weights = _stream_experts(streaming, layers, packers, key, between_steps)
    else:
        weights = _pack_all(list(packers.values()), key, between_steps)
    for path, packed in zip(packers, weights, strict=True):
        layers[path].storage.packed = packed
        if hasattr(layers[path], "principal"):  # from models/quantize/principal.py
            packed.set_principal(layers[path].principal.astype(np.float32))
    return sum(packed.nbytes for packed in weights)


def pack_floats(tier: Any, weight: mx.array) -> Weights:
    """Pack a float matrix, or a stack of them, that belongs to no layer."""
    holder = nn.Module()
    holder.weight = weight
    return _packer_for(tier, source_of(holder)).pack()


def _packer_for(tier: Any, source: Source, may_round: bool = False) -> Packer:
    arrays = (source.weight, source.scales, source.biases)
    packer: Packer = native().Packer(tier, source.format.index, source.columns, *arrays, source.gains(), may_round)
    return packer


def _pack_all(packers: list[Packer], key: WeightsKey | None, between_steps: Callable[[], None]) -> list[Weights]:
    mapped = PackedFile(packers, [], key, between_steps).open() if key else None
    if mapped is not None:
        return mapped
    weights = []
    for packer in packers:
        weights.append(packer.pack())
        between_steps()
    return weights


def _stream_experts(
    streaming: Streaming,
    layers: dict[str, nn.Module],
    packers: dict[str, Packer],
    key: WeightsKey | None,
    between_steps: Callable[[], None],
) -> tuple[dict[str, Packer], list[Weights]]:
    """Give the experts' layers weights that come from disk. Return the other layers' packers and weights."""
    by_layer = {id(layers[path]): packer for path, packer in packers.items()}
    experts = [layer for block in streaming.blocks for layer in block]
    if not all(id(layer) in by_layer and not layer.storage.read_by_model for layer in experts):
        raise StartupError("the model's experts don't fit in memory, and our kernels can't read them one by one.")
    blocks = [[by_layer.pop(id(layer)) for layer in block] for block in streaming.blocks]
    dense = {path: packer for path, packer in packers.items() if id(layers[path]) in by_layer}
    streamed = [packer for block in blocks for packer in block]
    file = PackedFile(list(dense.values()), streamed, key, between_steps) if key else None
    mapped = file.open() if file else None
    for layer, packed in zip(experts, streamed_weights(streaming, blocks, file if mapped else None), strict=True):
        layer.storage.packed = packed
    return dense, mapped or _pack_all(list(dense.values()), None, between_steps)


def _layers_with_weights(model: nn.Module) -> dict[str, nn.Module]:
    """Return each layer once, by its path. They are in running order, which keeps a pass's reads sequential."""
    kinds = tuple(REPLACEMENTS)
    found: dict[int, tuple[str, nn.Module]] = {
        id(layer): (path, layer) for path, layer in reversed(model.named_modules()) if isinstance(layer, kinds)
    }
    return {path: layer for path, layer in found.values() if "weight" in layer and layer["weight"].size}


def _adopt(layer: nn.Module, tier: Any, may_round: bool) -> Packer:
    """Take a layer's weights out of it, and give it the class that will call the kernels."""
    if type(layer) not in REPLACEMENTS:
        raise UnsupportedFormat(f"its class, {type(layer).__name__}, has arithmetic of its own")
    source = source_of(layer)
    originals = {name: layer.pop(name) for name in PARTS if layer.get(name) is not None}
    layer.storage = Storage(type(layer), originals, source.count, source.rows, source.columns)
    layer.__class__ = REPLACEMENTS[type(layer)]
    return _packer_for(tier, source, may_round)


def _restore(layer: nn.Module) -> None:
    layer.__class__ = layer.storage.kind
    dict.update(layer, layer.storage.originals)


def _drop_originals(storage: Storage) -> None:
    weight = storage.originals["weight"]
    if not storage.read_by_model:
        storage.originals = {}
    elif weight.dtype in FLOAT_MODES:  # models take their activations' dtype from this weight
        storage.originals["weight"] = weight.astype(mx.float32)


def _warn_of(left_to_mlx: dict[str, str]) -> None:
    for reason in dict.fromkeys(left_to_mlx.values()):
        first, *others = (path for path, own in left_to_mlx.items() if own == reason)
        more = f" (and {len(others)} more like it)" if others else ""
        log.warning("the layer %s%s runs on stock MLX, which is far slower: %s", first, more, reason)
