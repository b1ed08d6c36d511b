"""The table of operations, and the walk over a model's graph that records a plan with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from warmlm.kernels.backend import native
from warmlm.kernels.plan import attention, elementwise, indexing, products, recurrence
from warmlm.kernels.plan.arena import place_buffers
from warmlm.kernels.plan.layout import LAYOUTS
from warmlm.kernels.plan.nodes import Node, PlanRefused, in_order, read_graph
from warmlm.kernels.plan.overlap import overlap_reads
from warmlm.kernels.plan.program import Addresses, runs_of
from warmlm.kernels.plan.recorder import Recorder, Recurrence


def _record_input(recorder: Recorder, node: Node) -> Addresses:
    start = int(node.parameters[0])
    return recorder.program.token_inputs[start : start + node.size].reshape(node.shape)


def _record_substitute(recorder: Recorder, node: Node) -> Addresses:
    op = native().plan.substitute(int(node.parameters[0]))
    return recorder.program.step(op, recorder.operands(node), node.shape)


def _record_matmul(recorder: Recorder, node: Node) -> Addresses:
    if node.inputs[1].spans_keys:
        return attention.record_weighted_values(recorder, node)
    return products.record_matmul(recorder, node)


# How to record each primitive, by its name. Two more tables complete this one: layout.py has the primitives that
# only rearrange elements, and src/tier/elementwise.h has the elementwise functions.
OPERATIONS: dict[str, Callable[[Recorder, Node], Addresses]] = {
    # MLX's primitives
    "ArgPartition": indexing.record_ranking,
    "ArgReduce": indexing.record_extreme_index,
    "ArgSort": indexing.record_ranking,
    "Convolution": recurrence.record_convolution,
    "Gather": indexing.record_gather,
    "GatherAxis": indexing.record_take_along_axis,
    "Matmul": _record_matmul,
    "Max": elementwise.record_reduction,
    "Min": elementwise.record_reduction,
    "Partition": indexing.record_ranking,
    "Prod": elementwise.record_reduction,
    "ScatterAxis": indexing.record_put_along_axis,
    "SliceUpdate Prod": elementwise.record_slice_product,
    "Softmax": elementwise.record_softmax,
    "Sort": indexing.record_ranking,
    "Sum": elementwise.record_reduction,
    "Sum AllReduce": products.record_all_sum,
    # Our kernels
    "LayerNormKernel": products.record_kernel,
    "RowKernel": products.record_kernel,
    # The placeholders of trace.py
    "Attention": attention.record_attention,
    "ElementwiseScan": recurrence.record_scan,
    "Input": _record_input,
    "LinearAttention": recurrence.record_linear_attention,
    "NextState": recurrence.record_next_state,
    "SpanAttention": attention.record_span_attention,
    "Store": attention.record_store,
    "Substitute": _record_substitute,
}

# These write to a sequence's caches or read its other rows, so they run for every token, even if it needs no logits.
_STATEFUL = {"Convolution", "ElementwiseScan", "LinearAttention", "SpanAttention", "Store"}


@dataclass(frozen=True)
class Recorded:
    plan: Any  # the `Plan` of src/plan/plan.h
    recurrences: list[Recurrence]  # for each slot of recurrent state
    has_scan: bool  # whether a recurrent layer is an elementwise scan, as in Mamba 1
    packed_bytes: int  # of the weights that only the plan has packed


def record_plan(tier: Any, logits: mx.array, stores: list[mx.array], new_states: list[mx.array]) -> Recorded:
    """Record the steps that compute a traced model's logits and extend its caches, or raise `PlanRefused`."""
    logits_node, *cache_nodes = read_graph([logits, *stores, *new_states])
    state_nodes = cache_nodes[len(stores) :]
    for node in state_nodes:
        recurrence.find_scan(node)
    stateful = [node for node in in_order([logits_node, *cache_nodes]) if node.name in _STATEFUL]
    early = in_order([*stateful, *cache_nodes])
    late = in_order([logits_node], done=set(early))

    recorder = Recorder(tier, early, late)
    _record_nodes(recorder, early, kept=cache_nodes)
    cache_steps = len(recorder.program.steps)
    _record_nodes(recorder, late, kept=[logits_node])
    recurrences = recurrence.check_states(recorder, state_nodes)
    plan = _assemble(recorder, recorder.addresses(logits_node), cache_steps)
    has_scan = any(node.name == "ElementwiseScan" for node in stateful)
    return Recorded(plan, recurrences, has_scan, recorder.packed_bytes)


def _record_nodes(recorder: Recorder, nodes: list[Node], kept: list[Node]) -> None:
    for node in nodes:
        if not node.varies or node.spans_keys or node.name == "State":
            continue  # the nodes that read it will ask for what they need
        if node not in recorder.values and (node in kept or not elementwise.is_fused(recorder, node)):
            recorder.values[node] = _record_node(recorder, node)


def _record_node(recorder: Recorder, node: Node) -> Addresses:
    if node.name in LAYOUTS:
        return LAYOUTS[node.name](node, *recorder.operands(node))
    if node.name in recorder.functions:
        return elementwise.record_function(recorder, node)
    if node.name not in OPERATIONS:
        raise PlanRefused(f"plans lack its operation {node.name}")
    return OPERATIONS[node.name](recorder, node)


def _assemble(recorder: Recorder, logits: Addresses, cache_steps: int) -> object:
    program = recorder.program
    # The last step writes straight into the caller's array, which has only the rows that need logits.
    if len(program.steps) == cache_steps or runs_of(logits) != [program.whole(program.steps[-1].output)]:
        program.copy(logits)
    overlap_reads(program, cache_steps)
    places = place_buffers(program, cache_steps)
    buffers = []
    for index, buffer in enumerate(program.buffers):
        place = places.get(index)
        room = (place.stride, place.start, place.late) if place else (0, 0, False)
        buffers.append((buffer.width, *room, buffer.constant))
    carried = [index for index, place in places.items() if not place.late and place.last_step >= cache_steps]
    return native().plan.Plan(buffers, program.steps, cache_steps, carried, recorder.group_steps)
