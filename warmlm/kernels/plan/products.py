"""Records the nodes that are our own kernels already, and matrix products that a model writes out itself."""

import math

import mlx.core as mx
import numpy as np

from warmlm.kernels.backend import native
from warmlm.kernels.layers import pack_floats
from warmlm.kernels.plan.elementwise import Call, as_integers, compute, reduce
from warmlm.kernels.plan.nodes import Node, PlanRefused
from warmlm.kernels.plan.overlap import request_experts
from warmlm.kernels.plan.program import Addresses, Op
from warmlm.kernels.plan.recorder import Recorder

_ALIGNMENT = 16  # floats
_NO_BIAS = -1


def record_kernel(recorder: Recorder, node: Node) -> Addresses:
    """Record a node of src/primitives.h: a layer with packed weights, a norm or RoPE."""
    op, takes_any_rows = node.parameters
    operands = [_operand(recorder, source) for source in node.inputs]
    if takes_any_rows:
        return recorder.program.step(op, operands, node.shape)
    request_experts(recorder, node, operands)
    siblings = _siblings(recorder, node)
    if len(siblings) > 1:
        _record_together(recorder, siblings, operands[: op.product_inputs])
        return recorder.values[node]
    return _step_for_each_row(recorder, op, operands, node.shape)


def record_matmul(recorder: Recorder, node: Node) -> Addresses:
    left, right = node.inputs
    if right.varies:
        return _multiply_and_sum(recorder, node)
    while right.name == "Broadcast" and math.prod(right.inputs[0].shape[:-2]) == 1:
        right = right.inputs[0]
    matrices = math.prod(right.shape[:-2])
    if matrices > 1 and left.shape[-2] > 1:
        raise PlanRefused("it multiplies several rows by each of several matrices")
    weight = right.array.reshape(matrices, *right.shape[-2:]).swapaxes(1, 2).astype(mx.float32)
    packed = pack_floats(recorder.tier, weight if matrices > 1 else weight[0])
    recorder.packed_bytes += packed.nbytes
    rows = recorder.addresses(left).reshape(-1, matrices * left.shape[-1])
    sample = mx.zeros(rows.shape)
    product = packed.per_head(sample) if matrices > 1 else packed.linear(sample, None)
    op, _ = native().plan.describe(product)[2]
    return _step_for_each_row(recorder, op, [rows], product.shape).reshape(node.shape)


def record_all_sum(recorder: Recorder, node: Node) -> Addresses:
    op = native().plan.all_sum(recorder.tier, node.array)
    total = recorder.program.step(op, recorder.operands(node), node.shape)
    recorder.group_steps = len(recorder.program.steps)
    return total


def _operand(recorder: Recorder, node: Node) -> Addresses:
    addresses = recorder.addresses(node)
    return as_integers(recorder, addresses) if node.is_integer else addresses


def _step_for_each_row(recorder: Recorder, op: Op, operands: list[Addresses], shape: tuple[int, ...]) -> Addresses:
    """Run a kernel that takes one row for each token. A few models keep several, such as parallel residuals."""
    by_row = [operand.reshape(-1, operand.shape[-1]) for operand in operands]
    outputs = []
    for row in range(math.prod(shape[:-1])):
        outputs.append(recorder.program.step(op, [rows[row % len(rows)] for rows in by_row], shape[-1:]))
    return np.stack(outputs).reshape(shape)


def _siblings(recorder: Recorder, node: Node) -> list[Node]:
    """Find the layers that multiply the same input as `node`, with the same experts if it has any."""
    shared = _shared_inputs(node)
    if not shared:
        return []
    siblings = []
    waiting = [shared[0]]
    while waiting:
        for reader in dict.fromkeys(recorder.readers[waiting.pop(0)]):
            if reader.unshaped() is shared[0]:
                waiting.append(reader)
            elif _shared_inputs(reader) == shared and (reader in recorder.late) == (node in recorder.late):
                siblings.append(reader)
    return siblings


def _shared_inputs(node: Node) -> list[Node]:
    """Return the inputs that come before a layer's bias, or nothing if the node can't share a product."""
    if node.name != "RowKernel" or node.size != node.shape[-1]:
        return []
    count = node.parameters[0].product_inputs
    return [] if any(bias.varies for bias in node.inputs[count:]) else [each.unshaped() for each in node.inputs[:count]]


def _record_together(recorder: Recorder, layers: list[Node], shared: list[Addresses]) -> None:
    inputs = list(shared)
    parts = []
    offsets = [0]
    for layer in layers:
        biases = layer.inputs[len(shared) :]
        parts.append((layer.parameters[0], offsets[-1], layer.size, len(inputs) if biases else _NO_BIAS))
        inputs += [recorder.addresses(bias) for bias in biases]
        offsets.append(offsets[-1] + layer.size + -layer.size % _ALIGNMENT)
    output = recorder.program.step(native().plan.products(parts), inputs, (offsets[-1],))
    for layer, offset in zip(layers, offsets, strict=False):
        recorder.values[layer] = output[offset : offset + layer.size].reshape(layer.shape)


def _multiply_and_sum(recorder: Recorder, node: Node) -> Addresses:
    """Record a product of two activations, such as Mamba's state and its readout. Those are small."""
    left, right = recorder.operands(node)
    factors = np.broadcast_arrays(left[..., :, None, :], right.swapaxes(-1, -2)[..., None, :, :])
    terms = compute(recorder, Call("Multiply", list(factors)), factors[0].shape)
    return reduce(recorder, "Add", terms, [terms.ndim - 1]).reshape(node.shape)
