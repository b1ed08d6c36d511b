"""MLX's lazy graph, copied into plain objects."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from warmlm.kernels.backend import native

# The length of a traced layer's keys. It is a prime that no other axis has, so it marks all that depends on the
# sequence's length. It is large so that a model which treats long sequences differently shows that to the trace.
KEYS = 1_000_003

# These primitives keep the elements in order when they keep their number.
_RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Broadcast", "Contiguous", "StopGradient"}
_SOURCES = {"Input", "State", "Mask"}


class PlanRefused(Exception):
    """Says why a model can't have a plan. The message completes "no plan, because ..."."""


@dataclass(eq=False)
class Node:
    """One array of the graph, and the primitive that computes it."""

    array: mx.array
    name: str  # the primitive's, or "" for data
    parameters: Any  # the primitive's `state()`, which differs with its kind
    inputs: list["Node"] = field(default_factory=list)
    varies: bool = False  # whether it depends on the token; if not, it is a constant

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the array's shape, with 1 for the length of the keys."""
        return tuple(1 if size == KEYS else size for size in self.array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spans_keys(self) -> bool:
        return KEYS in self.array.shape

    @property
    def is_integer(self) -> bool:
        return mx.issubdtype(self.array.dtype, mx.integer)

    def unshaped(self) -> "Node":
        """Return the earliest node that has the same numbers in the same order."""
        node = self
        while node.inputs and node.size == node.inputs[0].size:
            recast = node.name == "AsType" and node.is_integer and node.inputs[0].is_integer
            if node.name not in _RESHAPES and not recast:
                break
            node = node.inputs[0]
        return node


def read_graph(outputs: list[mx.array]) -> list[Node]:
    """Return a node for each of `outputs`, linked to the nodes that it is computed from."""
    bindings = native().plan
    known: dict[int, Node] = {}
    unlinked: list[tuple[Node, list[mx.array]]] = []

    def node_for(array: mx.array) -> Node:
        identity = bindings.identify(array)
        if identity not in known:
            name, inputs, parameters = bindings.describe(array)
            known[identity] = Node(array, name, parameters)
            unlinked.append((known[identity], inputs))
        return known[identity]

    roots = [node_for(array) for array in outputs]
    while unlinked:
        node, inputs = unlinked.pop()
        node.inputs = [node_for(array) for array in inputs]
    for node in in_order(roots):
        node.varies = node.name in _SOURCES or any(each.varies for each in node.inputs)
    return roots


def in_order(roots: Iterable[Node], done: Container[Node] = ()) -> list[Node]:
    """List the nodes that `roots` need, other than those `done`, each after its inputs."""
    order = []
    seen = set()
    waiting = [(root, False) for root in roots][::-1]  # a deep model would overflow a recursive walk
    while waiting:
        node, inputs_listed = waiting.pop()
        if inputs_listed:
            order.append(node)
        elif node not in seen and node not in done:
            seen.add(node)
            waiting.append((node, True))
            waiting += [(each, False) for each in reversed(node.inputs)]
    return order
