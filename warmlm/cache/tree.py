"""A radix tree over tokens, with least-recently-used eviction. What a node holds is opaque to it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Protocol, Self, TypeVar

# The state of layers that can't be trimmed, after some tokens, is a leaf: those tokens and then this one.
SNAPSHOT = -1


class Segment(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def since(self) -> int:
        """Return the position of the snapshot that this one builds on, or 0 if it is whole."""

    def split(self, count: int) -> tuple[Self, Self]:
        """Return the parts for the first `count` tokens, and for the rest."""


S = TypeVar("S", bound=Segment)


@dataclass(eq=False)
class Node(Generic[S]):
    tokens: list[int]
    start: int
    segment: S
    parent: "Node[S] | None"
    children: "dict[int, Node[S]]" = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Match(Generic[S]):
    nodes: list[Node[S]]  # the last may go on past `length`
    length: int

    @property
    def diverged(self) -> bool:
        """Return whether the tree holds something longer, which goes on differently."""
        last = self.nodes[-1] if self.nodes else None
        return last is not None and (last.end > self.length or any(token != SNAPSHOT for token in last.children))

    def snapshots(self) -> list[Node[S]]:
        return [node.children[SNAPSHOT] for node in self.nodes if node.end <= self.length and SNAPSHOT in node.children]


def shared_length(a: list[int], b: list[int]) -> int:
    """Return the length of the common prefix. Slices are compared, since that runs in C."""
    length = 0
    limit = min(len(a), len(b))
    while length < limit and a[length : length + 64] == b[length : length + 64]:
        length += 64
    while length < limit and a[length] == b[length]:
        length += 1
    return min(length, limit)


class RadixTree(Generic[S]):
    def __init__(self, budget: int, on_remove: Callable[[S], None] = lambda _: None) -> None:
        self.budget = budget
        self.nbytes = 0
        self.roots: dict[int, Node[S]] = {}
        self._on_remove = on_remove
        # Oldest first. A node is always newer than those below it, so the oldest is a leaf.
        self._by_use: OrderedDict[Node[S], None] = OrderedDict()

    def __iter__(self) -> Iterator[Node[S]]:
        return iter(self._by_use)

    def match(self, tokens: list[int], after: Node[S] | None = None) -> Match[S]:
        """Return the longest path that `tokens` start with. With `after`, they follow that node's tokens."""
        nodes = []
        matched = 0
        children = after.children if after else self.roots
        while matched < len(tokens) and tokens[matched] in children:
            node = children[tokens[matched]]
            nodes.append(node)
            shared = shared_length(node.tokens, tokens[matched : matched + len(node.tokens)])
            matched += shared
            if shared < len(node.tokens):
                break
            children = node.children
        return Match(nodes, matched + (after.end if after else 0))

    def touch(self, node: Node[S] | None) -> None:
        """Make `node` and the path to it the most recently used."""
        while node:
            self._by_use.move_to_end(node)
            node = node.parent

    def order_by_use(self, used: Mapping[Node[S], float]) -> None:
        """Set the order of eviction from the times at which some nodes were last used."""
        latest = {node: used.get(node, 0.0) for node in self}
        for node in sorted(self, key=lambda node: -node.start):
            if node.parent:
                latest[node.parent] = max(latest[node.parent], latest[node])
        self._by_use = OrderedDict.fromkeys(sorted(self, key=lambda node: (latest[node], -node.start)))

    def tip(self, match: Match[S]) -> Node[S] | None:
        """Return the node that ends where `match` does, and touch it. It is None for a match of no tokens."""
        if not match.nodes:
            return None
        node = self.ending_at(match.nodes[-1], match.length)
        self.touch(node)
        return node

    def ending_at(self, node: Node[S], position: int) -> Node[S]:
        """Return the node on the path to `node` that ends at `position`, split from a longer one if need be."""
        while node.parent and node.start >= position:
            node = node.parent
        if node.end == position:
            return node
        count = position - node.start
        head, tail = node.segment.split(count)
        self.nbytes += tail.nbytes - node.segment.nbytes
        upper = self.add(node.parent, node.tokens[:count], head)
        node.segment = tail
        node.tokens = node.tokens[count:]
        node.start = position
        node.parent = upper
        upper.children[node.tokens[0]] = node
        return upper

    def add(self, parent: Node[S] | None, tokens: list[int], segment: S) -> Node[S]:
        """Add a node. The caller must `touch` the last that it adds to a path, before anything is evicted."""
        node = Node(tokens, parent.end if parent else 0, segment, parent)
        self._siblings(node)[tokens[0]] = node
        self._by_use[node] = None
        self.nbytes += segment.nbytes
        return node

    def remove(self, node: Node[S]) -> None:
        """Remove a node and everything below it."""
        if node not in self._by_use:
            return
        del self._siblings(node)[node.tokens[0]]
        doomed = [node]
        for each in doomed:
            doomed += each.children.values()
        for each in reversed(doomed):
            del self._by_use[each]
            each.children.clear()  # breaks the cycle with `parent`, so that the memory is freed now
            self.nbytes -= each.segment.nbytes
            self._on_remove(each.segment)

    def make_room(self, wanted: int, held: Iterable[list[int]]) -> int:
        """Evict until `wanted` more bytes fit, sparing the paths of `held`. Return the room that there is."""
        if self.nbytes + wanted > self.budget:
            spared: set[Node[S]] = set()
            for tokens in held:
                nodes = self.match(tokens).nodes
                self.touch(nodes[-1] if nodes else None)
                spared.update(nodes)
            while self._by_use and self.nbytes + wanted > self.budget:
                oldest = next(iter(self))
                if oldest in spared:
                    break
                self.remove(oldest)
        return self.budget - self.nbytes

    def check(self) -> None:
        """Raise `AssertionError` if an invariant is broken. For tests."""
        age = {node: index for index, node in enumerate(self)}
        assert self.nbytes == sum(node.segment.nbytes for node in self), "the byte count is off"
        assert len(age) == len(self.roots) + sum(len(node.children) for node in self), "a node is unreachable"
        for node in self:
            assert self._siblings(node)[node.tokens[0]] is node, "a node is filed under the wrong token"
            assert node.start == (node.parent.end if node.parent else 0), "a path has a gap"
            assert not node.parent or age[node.parent] > age[node], "a node would outlive its parent"
            assert SNAPSHOT not in node.tokens or (len(node.tokens), node.children) == (1, {}), "a snapshot is no leaf"

    def _siblings(self, node: Node[S]) -> dict[int, Node[S]]:
        return node.parent.children if node.parent else self.roots
