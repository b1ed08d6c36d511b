"""Orders a plan's steps so that arithmetic goes on while experts are read from disk."""

from itertools import pairwise

from warmlm.kernels.backend import native
from warmlm.kernels.plan.program import Addresses, Op, Program


def request_experts(program: Program, layer: Op, operands: list[Addresses]) -> None:
    """Before the first of a block's layers whose experts are on disk, append a step that starts to read them."""
    request = native().request_for(layer)
    if request:
        chosen = program.columns(operands[1])
        latest = next((step for step in reversed(program.steps) if native().is_request(step.op)), None)
        if not latest or latest.inputs != [chosen]:
            program.step_over(request, [chosen], (1,))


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
