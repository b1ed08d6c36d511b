"""The layers that stand in for MLX's once their weights are packed. Each calls the kernels in its place."""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.nn.layers import distributed
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from numpy.typing import NDArray

PARTS = ("weight", "scales", "biases")


class Weights(Protocol):
    """Packed weights, as the compiled module has them. src/weights/matmul.h describes the products."""

    nbytes: int

    def set_principal(self, directions: NDArray[np.float32]) -> None: ...
    def embed(self, ids: mx.array) -> mx.array: ...
    def linear(self, x: mx.array, bias: mx.array | None) -> mx.array: ...
    def route(self, x: mx.array, experts: mx.array, bias: mx.array | None) -> mx.array: ...
    def per_head(self, x: mx.array) -> mx.array: ...
    def transposed_per_head(self, x: mx.array) -> mx.array: ...


@dataclass
class Storage:
    """A layer's weights, and whether the model's own code read or wrote them during `repack`'s trial pass."""

    kind: type  # the layer's original class
    originals: dict[str, mx.array]
    count: int
    rows: int
    columns: int
    packed: Weights | None = None  # None during the trial pass
    read_by_model: bool = False
    written_by_model: bool = False


class Packed(nn.Module):
    """A layer that keeps its original arrays only if the model's own code reads them."""

    storage: Storage

    def __missing__(self, name: str) -> mx.array:
        original = self.storage.originals[name]
        self.storage.read_by_model = True
        return original

    def __getattr__(self, name: str) -> object:
        if name in PARTS and name in self.storage.originals:
            return self[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in PARTS:
            self.storage.written_by_model = True
        else:
            super().__setattr__(name, value)

    def as_linear(self, x: mx.array) -> mx.array:
        return self._product(x, dict.get(self, "bias"))

    def _product(self, x: mx.array, bias: mx.array | None) -> mx.array:
        storage = self.storage
        _check_width(x, storage.columns)
        if storage.packed is None:
            return mx.zeros((*x.shape[:-1], storage.rows))
        return storage.packed.linear(x.astype(mx.float32), _as_bias(bias, (storage.rows,)))


class PackedLinear(Packed):
    __call__ = Packed.as_linear


class PackedShard(Packed):
    """A linear layer with a shard of the input columns, under tensor parallelism. The ranks add up their results."""

    group: mx.distributed.Group

    def __call__(self, x: mx.array) -> mx.array:
        total = mx.distributed.all_sum(self._product(x, None), group=self.group)
        return total + self["bias"] if "bias" in self else total


class PackedEmbedding(Packed):
    def __call__(self, ids: mx.array) -> mx.array:
        if self.storage.packed is None:
            return mx.zeros((*ids.shape, self.storage.columns))
        return self.storage.packed.embed(ids.astype(mx.int32)[..., None])


class PackedExperts(Packed):
    """The experts of a mixture. The kernel groups rows by expert itself, so they need not be sorted."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        storage = self.storage
        _check_width(x, storage.columns)
        leading = (*mx.broadcast_shapes(x.shape[:-2], indices.shape), x.shape[-2])
        if storage.packed is None:
            return mx.zeros((*leading, storage.rows))
        if indices.dtype not in (mx.int32, mx.uint32):
            indices = indices.astype(mx.int32)
        x = x.astype(mx.float32)
        if indices.ndim and x.shape[-2] == 1 and x.shape[:-2] in (indices.shape, (*indices.shape[:-1], 1)):
            # All of a token's experts are one row of the kernel.
            x = x.reshape(*indices.shape[:-1], -1)
        else:
            x = mx.broadcast_to(x, (*leading, storage.columns))
            indices = mx.broadcast_to(indices[..., None, None], (*leading, 1))
        bias = _as_bias(dict.get(self, "bias"), (storage.count, storage.rows))
        return storage.packed.route(x, indices, bias).reshape(*leading, storage.rows)


class PackedHeads(Packed):
    """A matrix for each head, as latent attention has. The input is [batch, heads or 1, tokens, size]."""

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        storage = self.storage
        _check_width(x, storage.columns if transpose else storage.rows)
        *batch, heads, tokens, _ = x.shape
        if heads not in (1, storage.count):
            raise ValueError(f"a layer of {storage.count} heads was given the shape {x.shape}")
        width = storage.rows if transpose else storage.columns
        if storage.packed is None:
            return mx.zeros((*batch, storage.count, tokens, width))
        by_token = x.astype(mx.float32).swapaxes(-3, -2).flatten(-2)
        multiply = storage.packed.per_head if transpose else storage.packed.transposed_per_head
        return multiply(by_token).reshape(*batch, tokens, storage.count, width).swapaxes(-3, -2)


def _check_width(x: mx.array, width: int) -> None:
    if x.shape[-1] != width:
        raise ValueError(f"a layer of {width} inputs was given the shape {x.shape}")


def _as_bias(bias: mx.array | None, shape: tuple[int, ...]) -> mx.array | None:
    """Return a bias as the kernels read it: a flat f32 value for each output of each matrix."""
    return None if bias is None else mx.broadcast_to(bias.astype(mx.float32), shape).flatten()


# Exact classes only: a subclass may compute something else.
_BEHAVIOURS: dict[type, type[Packed]] = {
    nn.Linear: PackedLinear,
    nn.QuantizedLinear: PackedLinear,
    distributed.AllToShardedLinear: PackedLinear,
    distributed.QuantizedAllToShardedLinear: PackedLinear,
    distributed.ShardedToAllLinear: PackedShard,
    distributed.QuantizedShardedToAllLinear: PackedShard,
    nn.Embedding: PackedEmbedding,
    nn.QuantizedEmbedding: PackedEmbedding,
    SwitchLinear: PackedExperts,
    QuantizedSwitchLinear: PackedExperts,
    MultiLinear: PackedHeads,
    QuantizedMultiLinear: PackedHeads,
}
# Each is still an instance of its original class, since some layers check their children with `isinstance`.
REPLACEMENTS = {kind: type(packed.__name__, (packed, kind), {}) for kind, packed in _BEHAVIOURS.items()}
