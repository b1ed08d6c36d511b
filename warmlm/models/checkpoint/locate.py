"""Finds where each expert lies in a folder's safetensors, so that one can be read alone.

A family's `sanitize` renames, splits and stacks the stored tensors. Given extents in place of the experts' tensors,
it does the same to those, and so says where each layer's weights come from.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import mlx.core as mx
from mlx import nn

from warmlm.kernels import hooks
from warmlm.kernels.experts.stored import Extent, StoredExperts
from warmlm.kernels.experts.streaming import expert_layers, mark_stored
from warmlm.kernels.packed import PARTS

_ONE_EXPERT = re.compile(r"experts\.\d+\.")

# Reads a checkpoint's tensors again, and returns them sanitised, with these in the place of some.
Sanitize = Callable[[Mapping[str, Extent]], Mapping[str, Any]]


def mark_experts(model: nn.Module, extents: Callable[[], dict[str, Extent]], sanitize: Sanitize) -> None:
    """Tell each layer of experts how to find its weights. Nothing is looked up until one asks."""
    layers = expert_layers(model)
    counts = {layer["weight"].shape[0] for layer in layers.values()}

    @cache
    def sanitized() -> Mapping[str, Any]:
        of_experts = {
            name: extent
            for name, extent in extents().items()
            if _ONE_EXPERT.search(name) or (extent.ndim > 2 and extent.shape[0] in counts)
        }
        try:
            with hooks.overriding({"contiguous": _contiguous, "split": _split, "stack": _stack}):
                return sanitize(of_experts)
        except (AttributeError, TypeError, ValueError):  # it transposes the experts, or computes with them
            return {}

    for path, layer in layers.items():
        forms = {part: (layer[part].shape, layer[part].dtype) for part in PARTS if layer.get(part) is not None}
        mark_stored(layer, partial(_stored, sanitized, path, forms))


def _stored(
    sanitized: Callable[[], Mapping[str, Any]], path: str, forms: dict[str, tuple[tuple[int, ...], mx.Dtype]]
) -> StoredExperts | None:
    matrices = {}
    for part, (shape, dtype) in forms.items():
        found = sanitized().get(f"{path}.{part}")
        experts = found.unstacked() if isinstance(found, Extent) else found
        if not isinstance(experts, list) or any((each.shape, each.dtype) != (shape[1:], dtype) for each in experts):
            return None
        matrices[part] = experts
    return StoredExperts(matrices)


def _contiguous(array: object, **_: object) -> object:
    return array if isinstance(array, Extent) else None


def _split(array: object, sections: int, axis: int = 0) -> object:
    if not isinstance(array, Extent):
        return None
    size = array.shape[axis] // sections
    before = (slice(None),) * (axis % array.ndim)
    return [array[(*before, slice(index * size, (index + 1) * size))] for index in range(sections)]


def _stack(arrays: list[object], axis: int = 0) -> object:
    return list(arrays) if isinstance(arrays[0], Extent) and axis == 0 else None
