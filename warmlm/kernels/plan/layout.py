"""The primitives that only rearrange elements. Each function applies one to an array of addresses."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from warmlm.kernels.plan.nodes import Node, PlanRefused
from warmlm.kernels.plan.program import Addresses


def _reshape(node: Node, source: Addresses) -> Addresses:
    return source.reshape(node.shape)


def _broadcast(node: Node, source: Addresses) -> Addresses:
    return np.broadcast_to(source, node.shape)


def _cast(node: Node, source: Addresses) -> Addresses:
    """A plan holds integers and truth values as floats, so a cast that rounds nothing has nothing to do."""
    before = node.inputs[0]
    from_integer = before.is_integer or before.array.dtype == mx.bool_
    if node.array.dtype == mx.float32 or (node.is_integer and from_integer):
        return source
    raise PlanRefused(f"it rounds activations to {node.array.dtype}")


def _transpose(node: Node, source: Addresses) -> Addresses:
    return source.transpose(node.parameters)


def _slice(node: Node, source: Addresses) -> Addresses:
    return source[slices_of(*node.parameters)]


def _split(node: Node, source: Addresses) -> Addresses:
    (cuts, axis), part = node.parameters
    parts: list[Addresses] = np.split(source, cuts, axis)
    return parts[int(part)]


def _concatenate(node: Node, *sources: Addresses) -> Addresses:
    joined: Addresses = np.concatenate(sources, node.parameters)
    return joined


def _pad(node: Node, source: Addresses, filler: Addresses) -> Addresses:
    widths = [(0, 0)] * source.ndim
    for axis, before, after in zip(*node.parameters, strict=True):
        widths[axis] = (before, after)
    return np.pad(source, widths, constant_values=filler.item())


def _slice_update(node: Node, source: Addresses, update: Addresses) -> Addresses:
    updated = source.copy()
    updated[slices_of(*node.parameters[1:])] = update
    return updated


def slices_of(starts: list[int], ends: list[int], strides: list[int]) -> tuple[slice, ...]:
    """Convert the state of MLX's slices, where one that runs backwards to the first element has a negative end."""
    return tuple(
        slice(start, None if end < 0 < -stride else end, stride)
        for start, end, stride in zip(starts, ends, strides, strict=True)
    )


LAYOUTS: dict[str, Callable[..., Addresses]] = {
    "AsType": _cast,
    "Broadcast": _broadcast,
    "Concatenate": _concatenate,
    "Contiguous": _reshape,
    "Copy": _reshape,
    "ExpandDims": _reshape,
    "Flatten": _reshape,
    "Full": _broadcast,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SliceUpdate": _slice_update,
    "Split": _split,
    "Squeeze": _reshape,
    "StopGradient": _reshape,
    "Transpose": _transpose,
    "Unflatten": _reshape,
}
