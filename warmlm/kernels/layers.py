"""Moves a model's weights into our kernels' layout, by swapping the class of each layer that has them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.nn.layers import distributed
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

FLOATS = (mx.float32, mx.float16, mx.bfloat16)
_PARTS = ("weight", "scales", "biases")


@dataclass
class _Storage:
    kind: type
    originals: dict[str, mx.array]
    rows: int
    columns: int
    packed: Any = None  # None during the rehearsal
    read_by_model: bool = False
    written_by_model: bool = False


class _Packed(nn.Module):
    """The original arrays are kept only if the model's own code reaches into the layer for them."""

    storage: _Storage

    def __missing__(self, name: str) -> mx.array:
        original = self.storage.originals[name]
        self.storage.read_by_model = True
        return original

    def __getattr__(self, name: str) -> Any:
        if name in _PARTS and name in self.storage.originals:
            return self[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PARTS:
            self.storage.written_by_model = True
        else:
            super().__setattr__(name, value)

    def as_linear(self, x: mx.array) -> Any:
        return self.product(x, self.get("bias"))

    def product(self, x: mx.array, bias: mx.array | None) -> Any:
        storage = self.storage
        if x.shape[-1] != storage.columns:
            raise ValueError(f"a layer of {storage.columns} inputs was given the shape {x.shape}")
        if storage.packed is None:
            return mx.zeros((*x.shape[:-1], storage.rows))
        return storage.packed.linear(x.astype(mx.float32), bias)


class PackedLinear(_Packed):
    __call__ = _Packed.as_linear


class PackedShare(_Packed):
    """Has some of a layer's inputs. The machines add up their results."""

    def __call__(self, x: mx.array) -> Any:
        total = mx.distributed.all_sum(self.product(x, None), group=self.group)
        return total + self["bias"] if "bias" in self else total


class PackedEmbedding(_Packed):
    def __call__(self, ids: mx.array) -> Any:
        if self.storage.packed is None:
            return mx.zeros((*ids.shape, self.storage.columns))
        return self.storage.packed.embed(ids.astype(mx.int32)[..., None])


class PackedExperts(_Packed):
    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> Any:
        storage = self.storage
        leading = (*mx.broadcast_shapes(x.shape[:-2], indices.shape), x.shape[-2])
        if storage.packed is None:
            return mx.zeros((*leading, storage.rows))
        if indices.dtype not in (mx.int32, mx.uint32):
            indices = indices.astype(mx.int32)
        x = x.astype(mx.float32)
        if x.shape[-2] == 1 and x.shape[:-2] in (indices.shape, (*indices.shape[:-1], 1)):
            # All of a token's experts are one row of the kernel.
            x = x.reshape(*indices.shape[:-1], -1)
        else:
            x = mx.broadcast_to(x, (*leading, storage.columns))
            indices = mx.broadcast_to(indices[..., None, None], (*leading, 1))
        bias = self["bias"].flatten() if "bias" in self else None
        return storage.packed.route(x, indices, bias).reshape(*leading, storage.rows)


# Exact classes only: a subclass may compute something else.
_BEHAVIOURS: dict[type, type[_Packed]] = {
    nn.Linear: PackedLinear,
    nn.QuantizedLinear: PackedLinear,
    distributed.AllToShardedLinear: PackedLinear,
    distributed.QuantizedAllToShardedLinear: PackedLinear,
    distributed.ShardedToAllLinear: PackedShare,
    distributed.QuantizedShardedToAllLinear: PackedShare,
    nn.Embedding: PackedEmbedding,
    nn.QuantizedEmbedding: PackedEmbedding,
    SwitchLinear: PackedExperts,
    QuantizedSwitchLinear: PackedExperts,
}
# Each is still an instance of its original class, since some layers ask what their children are.
_REPLACEMENTS = {kind: type(packed.__name__, (packed, kind), {}) for kind, packed in _BEHAVIOURS.items()}


def repack(model: nn.Module, tier: Any, rehearse: Callable[[], object]) -> int:
    """Returns the bytes packed. `rehearse` builds, and does not evaluate, the graphs that the model will run.

    With lazily loaded weights, each layer is read, packed and freed in turn, so there is never a second copy.
    """
    layers = [layer for layer in model.modules() if _can_pack(layer)]
    layers = list({id(layer): layer for layer in layers}.values())
    for layer in layers:
        originals = {name: part for name in _PARTS if (part := layer.pop(name, None)) is not None}
        rows, stored = originals["weight"].shape[-2:]
        layer.storage = _Storage(type(layer), originals, rows, stored * 32 // getattr(layer, "bits", 32))
        layer.__class__ = _REPLACEMENTS[type(layer)]
    model.set_dtype(mx.float32)
    rehearse()
    for layer in layers:
        if layer.storage.written_by_model:  # a packed copy would go stale, so it stays MLX's
            layer.__class__ = layer.storage.kind
            dict.update(layer, layer.storage.originals)
    layers = [layer for layer in layers if isinstance(layer, _Packed)]
    # `modules` lists the last layer first. Packing in running order keeps a pass's reads sequential.
    for layer in reversed(layers):
        storage = layer.storage
        parts = (storage.originals.get(name) for name in _PARTS)
        storage.packed = tier.pack(*parts, getattr(layer, "bits", 0), getattr(layer, "group_size", 0))
        if not storage.read_by_model:
            storage.originals = {}
        elif "scales" not in storage.originals:  # models read the type of their activations from here
            storage.originals["weight"] = storage.originals["weight"].astype(mx.float32)
    return sum(layer.storage.packed.nbytes for layer in layers)


def _can_pack(layer: nn.Module) -> bool:
    if type(layer) not in _REPLACEMENTS or not layer["weight"].size:
        return False
    if "scales" not in layer:
        return layer["weight"].dtype in FLOATS
    affine = layer.mode == "affine" and layer.bits in (4, 8) and layer.group_size in (32, 64, 128)
    return bool(affine and layer["scales"].dtype in FLOATS and layer["scales"].dtype == layer["biases"].dtype)
