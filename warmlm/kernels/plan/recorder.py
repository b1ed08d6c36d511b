"""The state of a plan that is being recorded, which the functions in the table of operations share."""

from collections import defaultdict
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.kernels.plan.nodes import KEYS, Node, PlanRefused
from warmlm.kernels.plan.program import Addresses, Program


class Recurrence(Protocol):
    """The kernel of a recurrent layer, from src/plan/recurrence.h."""

    state_size: int
    journal_width: int

    def apply(self, state: NDArray[np.float32], journal: NDArray[np.float32]) -> None:
        """Take `state` through the tokens whose inputs are the rows of `journal`."""


class StateUpdate(NamedTuple):
    recurrence: Recurrence
    result: Addresses  # the kernel's new state, which must equal what the model leaves in its cache


class Recorder:
    def __init__(self, tier: Any, early: list[Node], late: list[Node]) -> None:
        """`early` has the nodes that the caches depend on, and `late` those that only the logits need."""
        self.tier = tier
        self.program = Program()
        self.functions = set(tier.elementwise_names())
        self.late = set(late)
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in (*early, *late):
            for source in node.inputs:
                self.readers[source].append(node)
        self.values: dict[Node, Addresses] = {}
        self.integers: dict[bytes, Addresses] = {}  # the int32 copies made so far, by their source's addresses
        self.states: dict[int, StateUpdate] = {}  # by slot
        self.packed_bytes = 0  # of the weights that only the plan has packed
        self.group_steps = 0  # after this many steps, no other rank is involved

    def addresses(self, node: Node) -> Addresses:
        """Return the value of a node that has been recorded, of a constant, or of a recurrent state."""
        if node not in self.values:
            if node.spans_keys:
                raise PlanRefused("it computes attention in a way that plans lack")
            if node.name == "State":
                self.values[node] = self.program.cache(node.shape)
            elif node.name == "Broadcast":
                self.values[node] = np.broadcast_to(self.addresses(node.inputs[0]), node.shape)
            elif not node.size:
                self.values[node] = np.zeros(node.shape, np.int64)
            else:
                self.values[node] = self.program.constant(numbers_of(node))
        return self.values[node]

    def operands(self, node: Node) -> list[Addresses]:
        return [self.addresses(source) for source in node.inputs]


def numbers_of(node: Node) -> NDArray[np.float32]:
    """Compute a constant."""
    if node.varies:
        raise PlanRefused("it computes weights from its input")
    numbers = np.asarray(node.array.astype(mx.float32))
    if node.is_integer and np.any(abs(numbers - KEYS) <= 1):
        raise PlanRefused("it takes positions from the length of its keys")
    return numbers
