"""The cache folder as a whole, with a subfolder for each identity. Only files that have our names are touched."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmlm.atomic import UNFINISHED_SUFFIX
from warmlm.cache import files
from warmlm.cache.identity import Identity
from warmlm.cache.tree import SNAPSHOT
from warmlm.origin import Origin

FOLDER_PREFIX = f"kv{files.FORMAT_VERSION}-"
_DRAFTS = "drafts"  # has the draft models' subfolders

_MODEL_FOLDER = re.compile(r"kv[0-9]+-[0-9a-f]{16}")
_KV_FILE = rf"(?P<start>[0-9]{{7,}})-[0-9a-f]{{32}}\{files.SUFFIX}"
_MARKER = r"upgraded(-[0-9a-f]{16})?"  # an empty file that a migration leaves
_FILE = re.compile(rf"{_KV_FILE}|tmp\w+\{UNFINISHED_SUFFIX}|{_MARKER}")


@dataclass(frozen=True)
class Listed:
    path: Path
    start: int  # the position of its first token
    nbytes: int
    used: float  # its modification time


@dataclass(frozen=True)
class Summary:
    model: str
    folder: Path
    tokens: int
    nbytes: int
    used: float
    origin: Origin | None = None  # None for a folder of another format version


def model_folder(root: Path, identity: Identity) -> Path:
    parent = root / _DRAFTS if identity.is_draft else root
    return parent / f"{FOLDER_PREFIX}{identity.digest[:16]}"


def model_folders(root: Path) -> list[Path]:
    """Return the folders of all models and draft models, of any format version."""
    return [path for path in _entries(root) + _entries(root / _DRAFTS) if _MODEL_FOLDER.fullmatch(path.name)]


def list_files(folder: Path) -> list[Listed]:
    """Return a model's cache files, in order of their first position."""
    found = []
    for path in _entries(folder):
        name = _FILE.fullmatch(path.name)
        with suppress(OSError):  # another server may be evicting it
            if name and path.is_file():
                status = path.stat()
                found.append(Listed(path, int(name["start"] or 0), status.st_size, status.st_mtime))
    return sorted(found, key=lambda file: file.start)


def read_headers(folder: Path) -> Iterator[tuple[Listed, files.Header]]:
    """Yield the files whose headers are valid, each with its header."""
    for file in list_files(folder):
        with suppress(OSError, files.BadFile):
            yield file, files.read_header(file.path)


def identity_of(folder: Path) -> Identity | None:
    """Return the identity that wrote a folder, or None if it has no valid file of this format version."""
    if not folder.name.startswith(FOLDER_PREFIX):
        return None
    identities = (header.identity for _, header in read_headers(folder))
    return next((each for each in identities if folder.name == FOLDER_PREFIX + each.digest[:16]), None)


def summarise(root: Path) -> list[Summary]:
    """Return a summary of each folder that holds any KV."""
    summaries = [_summary(folder) for folder in model_folders(root)]
    return [summary for summary in summaries if summary.nbytes]


def clear(root: Path) -> int:
    """Delete all stored KV, and return the bytes freed. A running server only sees cache misses."""
    return sum(map(delete_files, model_folders(root)))


def delete_files(folder: Path) -> int:
    """Delete one model's cache files, and their folder if nothing else is in it. Return the bytes freed."""
    listed = list_files(folder)
    for file in listed:
        file.path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
    return sum(file.nbytes for file in listed)


def _summary(folder: Path) -> Summary:
    listed = list_files(folder)
    model = "(unreadable)"
    tokens = 0
    for file in listed:
        with suppress(OSError, files.BadFile), files.open_file(file.path) as (frame, _):
            model = frame.metadata["model"]
            tokens += len(frame.tokens) - frame.tokens.count(SNAPSHOT)
    nbytes = sum(file.nbytes for file in listed)
    used = max((file.used for file in listed), default=0.0)
    identity = identity_of(folder)
    return Summary(model, folder, tokens, nbytes, used, identity.origin if identity else None)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
