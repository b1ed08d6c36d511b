"""The disk cache's index: a radix tree over one folder's files, which is rebuilt from their headers."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from warmlm.cache import folder
from warmlm.cache.files import Header, PrefixHash
from warmlm.cache.identity import Identity
from warmlm.cache.rows import Rows
from warmlm.cache.tree import SNAPSHOT, Node, RadixTree


@dataclass(eq=False)
class File:
    path: Path
    header: Header
    used: float  # the time of its last use
    unwritten: Rows | None = None  # while it waits for the writer


@dataclass(frozen=True)
class DiskSegment:
    """The rows of a file from `offset` on. A file's first segment counts its whole size, and removing it deletes it."""

    file: File
    offset: int
    nbytes: int

    @property
    def since(self) -> int:
        return self.file.header.since

    def split(self, count: int) -> tuple["DiskSegment", "DiskSegment"]:
        return self, DiskSegment(self.file, self.offset + count, 0)


DiskNode = Node[DiskSegment]
DiskTree = RadixTree[DiskSegment]


def rebuild(tree: DiskTree, path: Path, identity: Identity) -> None:
    """Fill an empty tree from a folder, in linear time. A file whose prefix is missing is left to be evicted."""
    by_prefix: dict[str, list[tuple[folder.Listed, Header]]] = defaultdict(list)
    for file, header in folder.read_headers(path):
        by_prefix[header.prefix].append((file, header))
    starts = sorted({header.start for found in by_prefix.values() for _, header in found})
    # Each entry is a place where files may begin: a node at or below it, its position, and its prefix hash.
    frontier: list[tuple[DiskNode | None, int, PrefixHash]] = [(None, 0, PrefixHash(identity.digest))]
    while frontier:
        below, position, prefix = frontier.pop()
        for file, header in by_prefix.pop(str(prefix), ()):
            if header.start != position:
                continue
            last = _add_file(tree, below and tree.ending_at(below, position), file, header)
            inside = starts[bisect_right(starts, position) : bisect_right(starts, position + len(header.tokens))]
            for count, digest in prefix.along(header.tokens, (start - position for start in inside)):
                if digest in by_prefix:
                    frontier.append((last, position + count, prefix.extended(header.tokens[:count])))
    tree.order_by_use({node: node.segment.file.used for node in tree})


def conversations(tree: DiskTree) -> list[DiskNode]:
    """Return the last node of each conversation, the least recently used first."""
    return [node for node in tree if node.tokens != [SNAPSHOT] and node.children.keys() <= {SNAPSHOT}]


def remove_conversation(tree: DiskTree, last: DiskNode) -> None:
    """Remove the part of a conversation that no other shares."""
    node = last
    while node.parent and node.parent.children.keys() - {SNAPSHOT} == {node.tokens[0]}:
        node = node.parent
    tree.remove(node)


def path_to(node: DiskNode | None) -> list[DiskNode]:
    """Return the nodes from the root down to `node`."""
    nodes = []
    while node:
        nodes.append(node)
        node = node.parent
    return nodes[::-1]


def _add_file(tree: DiskTree, parent: DiskNode | None, file: folder.Listed, header: Header) -> DiskNode:
    """Add a file's tokens after `parent`, and return the node that holds the last of them."""
    match = tree.match(header.tokens, parent)
    known = match.length - header.start  # two servers may have written the same tokens
    if known == len(header.tokens):
        return match.nodes[-1]
    if match.nodes:
        parent = tree.ending_at(match.nodes[-1], match.length)
    return tree.add(parent, header.tokens[known:], DiskSegment(File(file.path, header, file.used), known, file.nbytes))
