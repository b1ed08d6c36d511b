"""The disk cache's index, a radix tree over its files, and how that is rebuilt from their headers at start."""

import os
import time
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmlm.cache import files, folder
from warmlm.cache.files import Header, PrefixHash
from warmlm.cache.rows import Rows
from warmlm.cache.tree import SNAPSHOT, Node, RadixTree

_ABANDONED_SECONDS = 600  # an unfinished file of this age has no writer any more


@dataclass(eq=False)
class File:
    path: Path
    header: Header | None  # None for another model's file, which we only count and evict
    unwritten: Rows | None = None


@dataclass(frozen=True)
class DiskSegment:
    """The rows of a file from `offset` on. A file's first segment carries its size, and the file goes with it."""

    file: File
    offset: int
    nbytes: int

    @property
    def since(self) -> int:
        return self.file.header.since if self.file.header else 0

    def split(self, count: int) -> tuple["DiskSegment", "DiskSegment"]:
        return self, DiskSegment(self.file, self.offset + count, 0)


DiskNode = Node[DiskSegment]


def rebuild(tree: RadixTree[DiskSegment], root: Path, identity: str) -> None:
    """Fill an empty tree, in time that is linear in the number of files. Files that nothing leads to are deleted."""
    own_folder = folder.model_folder(root, identity)
    listed = folder.list_files(own_folder)
    used = _link(tree, listed, identity)
    kept = {node.segment.file.path for node in used}
    for file in listed:
        being_written = file.path.suffix == files.UNFINISHED_SUFFIX and time.time() - file.used < _ABANDONED_SECONDS
        if file.path not in kept and not being_written:
            with suppress(OSError):
                os.unlink(file.path)
    others = [path for path in folder.model_folders(root) if path != own_folder]
    for index, other in enumerate(others):
        # Another model's files are a chain under a token that no prompt has, so its last positions are evicted first.
        node = None
        for file in folder.list_files(other):
            node = tree.add(node, [SNAPSHOT - 1 - index], DiskSegment(File(file.path, None), 0, file.nbytes))
            used[node] = max(file.used, used[node.parent] if node.parent else 0.0)
    tree.order_by_use(used)


def _link(tree: RadixTree[DiskSegment], listed: list[folder.Listed], identity: str) -> dict[DiskNode, float]:
    """Add each file after the tokens that its prefix hash names. Return when each node was last used."""
    by_prefix: dict[str, list[tuple[folder.Listed, Header]]] = defaultdict(list)
    for file, header in folder.read_headers(listed):
        by_prefix[header.prefix].append((file, header))
    starts = sorted({header.start for found in by_prefix.values() for _, header in found})
    used = {}
    # Each entry is a place where files may begin: a node at or below it, its position, and its prefix hash.
    frontier: list[tuple[DiskNode | None, int, PrefixHash]] = [(None, 0, PrefixHash(identity))]
    while frontier:
        below, position, prefix = frontier.pop()
        for file, header in by_prefix.pop(str(prefix), ()):
            if header.start != position:
                continue
            last, is_new = _add_file(tree, below and tree.ending_at(below, position), file, header)
            if is_new:
                used[last] = file.used
            inside = starts[bisect_right(starts, position) : bisect_right(starts, position + len(header.tokens))]
            for count, digest in prefix.along(header.tokens, (start - position for start in inside)):
                if digest in by_prefix:
                    frontier.append((last, position + count, prefix.extended(header.tokens[:count])))
    return used


def _add_file(
    tree: RadixTree[DiskSegment], parent: DiskNode | None, file: folder.Listed, header: Header
) -> tuple[DiskNode, bool]:
    """Return the node that holds the file's last token, and whether the file was needed for it."""
    match = tree.match(header.tokens, parent)
    known = match.length - header.start  # two servers may have written the same tokens
    if known == len(header.tokens):
        return match.nodes[-1], False
    if match.nodes:
        parent = tree.ending_at(match.nodes[-1], match.length)
    return tree.add(parent, header.tokens[known:], DiskSegment(File(file.path, header), known, file.nbytes)), True
