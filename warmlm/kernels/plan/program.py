"""The buffers and steps of a plan that is being recorded.

An array's value is the *addresses* of its elements: for each, a buffer and a column in that buffer's row. Slicing,
transposing or joining arrays only rearranges addresses, and costs nothing when the plan runs. A copy is made only
for a kernel whose input is not one run of columns already.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmlm.kernels.backend import native
from warmlm.kernels.plan.nodes import PlanRefused

Addresses = NDArray[np.int64]  # a buffer's index in the high half, and a column in the low half
Op = object  # an operation of src/plan/ops.h or src/row_ops.h

_COLUMN_BITS = 32
_COLUMN_MASK = (1 << _COLUMN_BITS) - 1


class Columns(NamedTuple):
    buffer: int
    offset: int
    width: int


class Step(NamedTuple):
    op: Op
    inputs: list[Columns]
    output: int  # a buffer


@dataclass(frozen=True)
class Buffer:
    width: int
    constant: NDArray[np.float32] | None = None
    is_cache: bool = False  # it stands for a sequence's keys, values or state, which ordinary steps can't read


class Program:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.token_inputs = self._add(Buffer(native().plan.TOKEN_INPUTS), (-1,))

    def constant(self, numbers: NDArray[np.float32]) -> Addresses:
        return self._add(Buffer(numbers.size, np.ascontiguousarray(numbers).reshape(-1)), numbers.shape)

    def cache(self, shape: tuple[int, ...]) -> Addresses:
        return self._add(Buffer(math.prod(shape), is_cache=True), shape)

    def step(self, op: Op, inputs: list[Addresses], shape: tuple[int, ...]) -> Addresses:
        """Append a step that reads each of `inputs` as one run of columns, and return its output."""
        return self.step_over(op, [self.columns(addresses) for addresses in inputs], shape)

    def step_over(self, op: Op, inputs: list[Columns], shape: tuple[int, ...]) -> Addresses:
        if any(self.buffers[columns.buffer].is_cache for columns in inputs):
            raise PlanRefused("it uses its cache or recurrent state in a way that plans lack")
        output = self._add(Buffer(math.prod(shape)), shape)
        self.steps.append(Step(op, inputs, len(self.buffers) - 1))
        return output

    def columns(self, addresses: Addresses) -> Columns:
        """Return one run of columns that holds these elements in order, and copy them there if need be."""
        runs = runs_of(addresses)
        return runs[0] if len(runs) == 1 else runs_of(self.copy(addresses))[0]

    def copy(self, addresses: Addresses) -> Addresses:
        """Append a step that copies these elements to a buffer of their own."""
        runs = runs_of(addresses)
        sources = sorted({run.buffer for run in runs})
        op = native().plan.copy([run._replace(buffer=sources.index(run.buffer)) for run in runs])
        return self.step_over(op, [self.whole(buffer) for buffer in sources], addresses.shape)

    def whole(self, buffer: int) -> Columns:
        return Columns(buffer, 0, self.buffers[buffer].width)

    def _add(self, buffer: Buffer, shape: tuple[int, ...]) -> Addresses:
        if not buffer.width:
            raise PlanRefused("it computes an empty array")
        start = len(self.buffers) << _COLUMN_BITS
        self.buffers.append(buffer)
        return np.arange(start, start + buffer.width, dtype=np.int64).reshape(shape)


def buffers_of(addresses: Addresses) -> Addresses:
    return addresses >> _COLUMN_BITS


def columns_of(addresses: Addresses) -> Addresses:
    return addresses & _COLUMN_MASK


def runs_of(addresses: Addresses) -> list[Columns]:
    """Cut the elements, in order, into runs of consecutive columns."""
    flat = addresses.reshape(-1)
    breaks = np.flatnonzero(flat[1:] != flat[:-1] + 1) + 1
    starts = [0, *breaks.tolist()]
    ends = [*starts[1:], flat.size]
    firsts = flat[starts].tolist()
    return [
        Columns(first >> _COLUMN_BITS, first & _COLUMN_MASK, end - start)
        for first, start, end in zip(firsts, starts, ends, strict=True)
    ]
