"""Orders a plan's steps so that arithmetic goes on while experts are read from disk."""

from itertools import islice, pairwise

from warmlm.kernels.backend import native
from warmlm.kernels.plan.nodes import Node
from warmlm.kernels.plan.program import Addresses, Program
from warmlm.kernels.plan.recorder import Recorder, numbers_of

_MOST_ROUTING_NODES = 64  # between a router's scores and its choice


def request_experts(recorder: Recorder, layer: Node, operands: list[Addresses]) -> None:
    """Before the first of a block's layers whose experts are on disk, append a step that starts to read them."""
    request = native().request_for(layer.parameters[0])
    if not request:
        return
    program = recorder.program
    inputs = [program.columns(operands[1])]
    previous = next((step for step in reversed(program.steps) if native().is_request(step.op)), None)
    if previous and previous.inputs[0] == inputs[0]:
        return
    router = _router_of(layer.inputs[1])
    if router:
        source, *biases = router.inputs
        inputs.append(program.columns(recorder.addresses(source)))
        if previous and previous.inputs[-1].width == source.size and len(previous.inputs) == len(inputs):
            bias = numbers_of(biases[0]).tolist() if biases else []
            native().guess_with(previous.op, router.parameters[0], bias)
    program.step_over(request, inputs, (1,))


def _router_of(chosen: Node) -> Node | None:
    """Return the nearest linear layer that a choice of experts comes from."""
    nodes = [chosen]
    for node in islice(nodes, _MOST_ROUTING_NODES):
        if node.name == "RowKernel" and node.parameters[0].product_inputs == 1:
            return None if any(bias.varies for bias in node.inputs[1:]) else node
        nodes += [source for source in node.inputs if source.varies and source not in nodes]
    return None


def overlap_reads(program: Program, cache_steps: int) -> None:
    """Move the steps that don't need a block's experts, such as a shared expert's, ahead of those that do."""
    steps = program.steps
    requests = {index for index, step in enumerate(steps) if native().is_request(step.op)}
    # No step leaves its half of the plan, and the last one writes the logits.
    for start, end in pairwise(sorted({*requests, cache_steps, len(steps) - 1})):
        if start not in requests:
            continue
        waiting = {steps[start].inputs[0].buffer}  # the buffers that the experts' steps read or lead to
        for step in steps[start + 1 : end]:
            if any(columns.buffer in waiting for columns in step.inputs):
                waiting.add(step.output)
        steps[start + 1 : end] = sorted(steps[start + 1 : end], key=lambda step: step.output in waiting)
