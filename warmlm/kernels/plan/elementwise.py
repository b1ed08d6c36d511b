"""Records elementwise primitives, with each chain of them fused into one step, and reductions."""

import math
from typing import NamedTuple, Union

import mlx.core as mx
import numpy as np

from warmlm.kernels.backend import native
from warmlm.kernels.plan.layout import slices_of
from warmlm.kernels.plan.nodes import Node, PlanRefused
from warmlm.kernels.plan.program import Addresses, buffers_of, columns_of
from warmlm.kernels.plan.recorder import Recorder

_FOLDS = {"Sum": "Add", "Prod": "Multiply", "Max": "Maximum", "Min": "Minimum"}


class Call(NamedTuple):
    """A function of src/tier/elementwise.h, on operands of one shape."""

    function: str
    operands: list[Union["Call", Addresses]]


def is_fused(recorder: Recorder, node: Node) -> bool:
    """Return whether the node is fused into its only reader's step."""
    readers = recorder.readers[node]
    if node.name not in recorder.functions or len(readers) != 1:
        return False
    return readers[0].name in recorder.functions or _adds_vectors(readers[0])


def record_function(recorder: Recorder, node: Node) -> Addresses:
    return compute(recorder, _call_for(recorder, node), node.shape)


def record_slice_product(recorder: Recorder, node: Node) -> Addresses:
    """Record `x.at[part].multiply(factor)`, which scaled RoPE uses."""
    source, factor = recorder.operands(node)
    part = slices_of(*node.parameters[1:])
    product = Call("Multiply", [source[part], np.broadcast_to(factor, source[part].shape)])
    updated = source.copy()
    updated[part] = compute(recorder, product, source[part].shape)
    return updated


def record_reduction(recorder: Recorder, node: Node) -> Addresses:
    source = node.inputs[0]
    if _adds_vectors(node) and source.name in recorder.functions and source not in recorder.values:
        total = compute(recorder, _call_for(recorder, source), source.shape, addends=source.shape[-2])
    else:
        total = reduce(recorder, _FOLDS[node.name], recorder.addresses(source), node.parameters[1])
    return total.reshape(node.shape)


def record_softmax(recorder: Recorder, node: Node) -> Addresses:
    op = native().plan.softmax(recorder.tier, node.shape[-1])
    return recorder.program.step(op, recorder.operands(node), node.shape)


def reduce(recorder: Recorder, function: str, source: Addresses, axes: list[int]) -> Addresses:
    """Fold `axes` of `source`, and return the result flat."""
    first = min(axes)
    together = np.moveaxis(source, sorted(axes), range(first, first + len(axes)))
    size = math.prod(source.shape[axis] for axis in axes)
    inner = math.prod(together.shape[first + len(axes) :])
    op = native().plan.reduce(recorder.tier, function, size, inner)
    return recorder.program.step(op, [together], (source.size // size,))


def as_integers(recorder: Recorder, source: Addresses) -> Addresses:
    """Convert to the int32 that kernels take for ids and positions. Each source is converted once."""
    key = source.tobytes()
    if key not in recorder.integers:
        recorder.integers[key] = compute(recorder, Call("ToInteger", [source]), source.shape)
    return recorder.integers[key].reshape(source.shape)


def compute(recorder: Recorder, call: Call, shape: tuple[int, ...], addends: int = 1) -> Addresses:
    """Append one step for a tree of calls. With `addends`, it also sums the last axis but one, of that size."""
    sources: list[Addresses] = []
    _collect_sources(call, sources)
    calls: list[tuple[str, list[int]]] = []
    _flatten(call, sources, calls)

    # Long segments are quickest. An input that has none as long as the last axis is copied into order.
    shortest = next((size for size in reversed(shape) if size > 1), 1)
    sources = [each if _is_regular(each, shortest) else recorder.program.copy(each) for each in sources]
    lengths = [shortest] if addends > 1 else [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    length = next(each for each in lengths if all(_is_regular(source, each) for source in sources))

    inputs = []
    accesses = []
    for source in sources:
        segments = source.reshape(-1, length)
        inputs.append(recorder.program.whole(int(buffers_of(segments[0, 0]))))
        accesses.append((columns_of(segments[:, 0]).tolist(), bool(segments[0, 0] == segments[0, -1])))
    op = native().plan.fused(recorder.tier, accesses, calls, addends)
    return recorder.program.step_over(op, inputs, shape if addends == 1 else (*shape[:-2], shape[-1]))


def _adds_vectors(node: Node) -> bool:
    """Return whether the node sums the last axis but one, as a mixture does with its experts' outputs."""
    if node.name != "Sum":
        return False
    shape = node.inputs[0].shape
    return node.parameters[1] == [len(shape) - 2] and min(shape[-2:]) > 1


def _call_for(recorder: Recorder, node: Node) -> Call:
    if node.array.dtype in (mx.float16, mx.bfloat16) or (node.is_integer and node.name == "Divide"):
        raise PlanRefused(f"it computes {node.name} in {node.array.dtype}")
    operands: list[Call | Addresses] = []
    for source in node.inputs:
        is_pending = source.varies and source not in recorder.values and is_fused(recorder, source)
        operands.append(_call_for(recorder, source) if is_pending else recorder.addresses(source))
    return Call(node.name, operands)


def _collect_sources(call: Call, sources: list[Addresses]) -> None:
    for operand in call.operands:
        if isinstance(operand, Call):
            _collect_sources(operand, sources)
        elif not any(operand is source for source in sources):
            sources.append(operand)


def _flatten(call: Call, sources: list[Addresses], calls: list[tuple[str, list[int]]]) -> int:
    """Append `call` after its operands, and return the index of its result."""
    identities = [id(source) for source in sources]
    operands = [
        _flatten(operand, sources, calls) if isinstance(operand, Call) else identities.index(id(operand))
        for operand in call.operands
    ]
    calls.append((call.function, operands))
    return len(sources) + len(calls) - 1


def _is_regular(source: Addresses, length: int) -> bool:
    """Return whether every segment of `length` is a run of one buffer's columns, or every one repeats a number."""
    segments = source.reshape(-1, length)
    buffers = buffers_of(segments[:, 0])
    steps = segments[:, 1:] - segments[:, :-1]
    return bool((buffers == buffers[0]).all() and ((steps == 1).all() or not steps.any()))
