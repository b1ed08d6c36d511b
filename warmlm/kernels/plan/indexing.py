"""Records the primitives that sort and look up, which mixtures of experts use to route each token."""

import math

import numpy as np

from warmlm.kernels.backend import native
from warmlm.kernels.plan.elementwise import Call, compute
from warmlm.kernels.plan.nodes import Node, PlanRefused
from warmlm.kernels.plan.program import Addresses
from warmlm.kernels.plan.recorder import Recorder, numbers_of

_EVERY_PLACE = -1  # a sort is a partition around every place


def record_ranking(recorder: Recorder, node: Node) -> Addresses:
    """Record a sort or a partition, of numbers or of their indices."""
    kth, axis = node.parameters if node.name.endswith("Partition") else (_EVERY_PLACE, node.parameters)
    source = np.moveaxis(recorder.addresses(node.inputs[0]), axis, -1)
    size = source.shape[-1]
    result = recorder.program.step(native().plan.rank(size, kth), [source], source.shape)
    if not node.name.startswith("Arg"):
        result = recorder.program.step(native().plan.take(size, 1), [source, result], source.shape)
    return np.moveaxis(result, -1, axis)


def record_extreme_index(recorder: Recorder, node: Node) -> Addresses:
    """Record an argmin or an argmax."""
    is_argmax, axis = node.parameters
    source = np.moveaxis(recorder.addresses(node.inputs[0]), axis, -1)
    if is_argmax:
        source = compute(recorder, Call("Negative", [source]), source.shape)
    ranked = recorder.program.step(native().plan.rank(source.shape[-1], 0), [source], source.shape)
    return ranked[..., 0].reshape(node.shape)


def record_take_along_axis(recorder: Recorder, node: Node) -> Addresses:
    table, indices = (np.moveaxis(each, node.parameters, -1) for each in recorder.operands(node))
    taken = recorder.program.step(native().plan.take(table.shape[-1], 1), [table, indices], indices.shape)
    return np.moveaxis(taken, -1, node.parameters)


def record_put_along_axis(recorder: Recorder, node: Node) -> Addresses:
    axis = node.parameters[1]
    operands = [np.moveaxis(each, axis, -1) for each in recorder.operands(node)]
    shape = operands[0].shape
    return np.moveaxis(recorder.program.step(native().plan.put(shape[-1]), operands, shape), -1, axis)


def record_gather(recorder: Recorder, node: Node) -> Addresses:
    """Record `table[indices]`, or `mx.take` on any one axis."""
    axes, sizes = node.parameters
    table = recorder.addresses(node.inputs[0])
    if len(axes) != 1 or math.prod(sizes) * table.shape[axes[0]] != table.size:
        raise PlanRefused("it indexes several axes at once")
    table = np.moveaxis(table, axes[0], 0)
    indices = node.inputs[1]
    if not indices.varies:
        return table[numbers_of(indices).astype(np.int64)].reshape(node.shape)
    op = native().plan.take(len(table), table[0].size)
    return recorder.program.step(op, [table, recorder.addresses(indices)], node.shape)
