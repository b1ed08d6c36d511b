"""The cache folder as a whole: one subfolder for each model. It touches only files that have our names."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmlm.cache import files
from warmlm.cache.tree import SNAPSHOT
from warmlm.origin import Origin

DRAFTS = "drafts"  # a draft model's KV, laid out like the folder above it
UPGRADED = "upgraded"  # an empty file in a model's folder, which has taken over an outdated folder's conversations

_MODEL_FOLDER = re.compile(r"kv[0-9]+-[0-9a-f]{16}")
_FILE = re.compile(rf"[0-9]{{7,}}-[0-9a-f]{{32}}\{files.SUFFIX}|tmp\w+\{files.UNFINISHED_SUFFIX}")


@dataclass(frozen=True)
class Listed:
    path: Path
    nbytes: int
    used: float


@dataclass(frozen=True)
class Summary:
    model: str
    folder: Path  # or the one file, for packed weights
    tokens: int
    nbytes: int
    used: float
    origin: Origin | None = None  # unknown for what an earlier release stored


def model_folder(root: Path, identity: str) -> Path:
    return root / f"kv{files.FORMAT_VERSION}-{identity[:16]}"


def model_folders(root: Path) -> list[Path]:
    return [path for path in _entries(root) if _MODEL_FOLDER.fullmatch(path.name)]


def list_files(folder: Path) -> list[Listed]:
    """Return a model's cache files, in order of their first position."""
    found = []
    for path in _entries(folder):
        with suppress(OSError):  # another server may be evicting it
            if _FILE.fullmatch(path.name) and path.is_file():
                status = path.stat()
                found.append(Listed(path, status.st_size, status.st_mtime))
    return found


def read_headers(listed: list[Listed]) -> Iterator[tuple[Listed, files.Header]]:
    """Yield the files whose headers are sound, each with its header."""
    for file in listed:
        try:
            header = files.read_header(file.path)
        except (OSError, files.BadFile):
            continue
        if header.file_name == file.path.name:
            yield file, header


def summarise(root: Path) -> list[Summary]:
    """Return a summary of each model's files, for `cache list`."""
    summaries = []
    for folder in model_folders(root) + model_folders(root / DRAFTS):
        listed = list_files(folder)
        if not listed:
            continue
        headers = [header for _, header in read_headers(listed)]
        model = headers[-1].model if headers else "(unreadable)"
        tokens = sum(len(header.tokens) for header in headers if header.tokens != [SNAPSHOT])
        nbytes = sum(file.nbytes for file in listed)
        summaries.append(Summary(model, folder, tokens, nbytes, max(file.used for file in listed)))
    return summaries


def clear(root: Path) -> int:
    """Delete all stored KV, and return the bytes freed. A running server only sees misses."""
    return sum(map(delete_files, model_folders(root) + model_folders(root / DRAFTS)))


def delete_files(folder: Path) -> int:
    """Delete one model's cache files, and their folder if nothing else is in it. Return the bytes freed."""
    listed = list_files(folder)
    for file in listed:
        file.path.unlink(missing_ok=True)
    with suppress(OSError):
        (folder / UPGRADED).unlink(missing_ok=True)
        folder.rmdir()
    return sum(file.nbytes for file in listed)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
