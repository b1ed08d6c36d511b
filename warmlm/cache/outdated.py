"""Finds the conversations that an earlier release stored for the same checkpoint, under another identity.

Their KV is of no use, but the files hold the tokens. A file names what comes before it by a hash that starts from
the old identity, which is lost. So this module only says which files may come before it, likeliest first.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from warmlm.cache import folder
from warmlm.cache.disk import DiskCache
from warmlm.cache.files import Header
from warmlm.cache.tree import SNAPSHOT


@dataclass(eq=False)
class OldFile:
    path: Path
    header: Header
    used: float
    is_placed: bool = False  # whether the tokens before it are known
    parent: "OldFile | None" = None  # the file that holds the token before its first
    continued_at: set[int] = field(default_factory=set)  # positions from which other files are known to go on

    @property
    def start(self) -> int:
        return self.header.start

    @property
    def end(self) -> int:
        return self.start + len(self.header.tokens)

    def conversation(self, end: int) -> list[int]:
        """Return the first `end` tokens of the conversation that this placed file is part of."""
        pieces = []
        file: OldFile | None = self
        while file:
            pieces.append(file.header.tokens[: end - file.start])
            end = file.start
            file = file.parent
        return [token for piece in reversed(pieces) for token in piece]


Siblings = list[OldFile]  # files that follow the same tokens


class OutdatedFolder:
    """The files of one old identity, and what is known so far of their order."""

    def __init__(self, path: Path, found: list[tuple[folder.Listed, Header]]) -> None:
        self.path = path
        self.is_tagged = any(header.checkpoint for _, header in found)  # if not, only its KV shows whose it is
        self._snapshots = {header.start for _, header in found if header.tokens == [SNAPSHOT]}
        self._files = [OldFile(file.path, header, file.used) for file, header in found if header.tokens != [SNAPSHOT]]
        self._ends = {file.end for file in self._files}
        by_prefix: dict[str, Siblings] = defaultdict(list)
        for file in self._files:
            by_prefix[file.header.prefix].append(file)
        # In order of position, so every file that may come before the first of them is placed or given up.
        self.unplaced = sorted(by_prefix.values(), key=lambda siblings: siblings[0].start)

    def parents_of(self, siblings: Siblings) -> list[OldFile]:
        """Return the files that may come before `siblings`: first those that end there, then the closest in time."""
        start = siblings[0].start
        written = min(file.used for file in siblings)
        found = [file for file in self._files if file.start < start <= file.end and start not in file.continued_at]
        return sorted(found, key=lambda file: (file.end != start, abs(file.used - written)))

    def place(self, siblings: Siblings, parent: OldFile | None) -> None:
        self.unplaced.remove(siblings)
        if parent:
            parent.continued_at.add(siblings[0].start)
        for file in siblings:
            file.parent = parent
            file.is_placed = True

    def snapshots_in(self, file: OldFile) -> list[int]:
        """Return the positions within `file` at which its conversation may have had a snapshot."""
        inside = sorted(position for position in self._snapshots if file.start < position <= file.end)
        return [position for position in inside if position == file.end or position not in self._ends]


def find_outdated(disk: DiskCache, row_bytes: int) -> list[OutdatedFolder]:
    """Return the other folders that may be of `disk`'s checkpoint. This reads files, so call it in the background."""
    own = folder.read_headers(folder.list_files(disk.folder))
    # The first release gave a checkpoint one folder. If that is ours or has been upgraded, the rest are others'.
    takes_untagged = not (disk.folder / folder.UPGRADED).exists() and all(header.checkpoint for _, header in own)
    outdated = []
    for path in folder.model_folders(disk.root):
        found = _headers_if_ours(path, disk, row_bytes) if path != disk.folder else []
        candidate = OutdatedFolder(path, found)
        has_start = candidate.unplaced and candidate.unplaced[0][0].start == 0
        if has_start and (candidate.is_tagged or takes_untagged):
            outdated.append(candidate)
    return outdated


def _headers_if_ours(path: Path, disk: DiskCache, row_bytes: int) -> list[tuple[folder.Listed, Header]]:
    found = []
    for file, header in folder.read_headers(folder.list_files(path)):
        is_ours = header.checkpoint == disk.checkpoint if header.checkpoint else header.model == disk.model
        if not is_ours or (header.tokens != [SNAPSHOT] and header.width != row_bytes):
            return []
        found.append((file, header))
    return found
