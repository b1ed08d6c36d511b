"""Places a plan's buffers in memory, reusing the space of buffers that no later step reads."""

from dataclasses import dataclass

from warmlm.kernels.plan.program import Program

_LINE = 16  # floats in a cache line


@dataclass(frozen=True)
class Place:
    start: int  # in floats for each row
    stride: int
    late: bool  # whether it is in the arena that has only the rows which need logits
    last_step: int  # the last step that reads the buffer


def place_buffers(program: Program, cache_steps: int) -> dict[int, Place]:
    """Place the token inputs and every step's output but the last, which the caller of a plan provides."""
    last_steps = {0: -1}
    for index, step in enumerate(program.steps):
        last_steps[step.output] = index
        last_steps.update((columns.buffer, index) for columns in step.inputs)

    places = {}
    in_use: list[Place] = []
    outputs = [0, *(step.output for step in program.steps[:-1])]
    for index, buffer in enumerate(outputs, start=-1):
        late = index >= cache_steps
        in_use = [place for place in in_use if place.last_step >= index and place.late == late]
        stride = _stride_for(program.buffers[buffer].width)
        places[buffer] = Place(_first_gap(in_use, stride), stride, late, last_steps[buffer])
        in_use.append(places[buffer])
    return places


def _stride_for(width: int) -> int:
    """Round up to an odd number of cache lines, so that rows don't fall into the same cache sets."""
    lines = -(-width // _LINE)
    return (lines | 1) * _LINE


def _first_gap(in_use: list[Place], size: int) -> int:
    start = 0
    for place in sorted(in_use, key=lambda place: place.start):
        if place.start - start >= size:
            break
        start = place.start + place.stride
    return start
