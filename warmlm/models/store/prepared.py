"""Keeps what a first start prepares from a checkpoint's small files, such as its tokenizer, for later starts.

A file has a line with its format, a line of JSON, and its parts. The JSON has the file's origin, the sizes of the
parts, and a checksum. That also covers the code that made them, so a file is used only by the same code.
"""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from warmlm.atomic import UNFINISHED_SUFFIX, replacing
from warmlm.errors import one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.base import Checkpoint, files_digest
from warmlm.origin import Origin
from warmlm.recency import by_last_use
from warmlm.settings import public_name
from warmlm.version import VERSION

log = logging.getLogger("warmlm")

FOLDER = "prepared"
MOST_FILES = 64  # the one that was used longest ago makes room

_MAGIC = b"warmlm prepared 1\n"
_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]+")
_MAX_HEADER_BYTES = 2**16
_MAX_PART_BYTES = 2**28
_ABANDONED_SECONDS = 3600  # after which an unfinished file belongs to a process that was killed
_LIBRARIES = ("transformers", "tokenizers", "mlx_lm", "llguidance")
_OWN_CODE = ("models/checkpoint/**/*.py", "models/vision/**/*.py", "chat/tokenizer.py")
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError)


class PreparedFile:
    """One thing that is made from a checkpoint. A model loads without it, so nothing here raises for a bad disk."""

    def __init__(self, owner: Checkpoint, cache_root: Path, topic: str, inputs: Iterable[bytes]) -> None:
        """`inputs` are all that it is made from."""
        digest = files_digest([owner])
        self._origin = Origin(public_name(owner.name), digest, digest)
        self._path = cache_root / FOLDER / f"{_digest([digest.encode(), *inputs])}.{topic}"

    def read(self) -> list[bytes] | None:
        """Return the parts, or None if the file is missing, damaged or from other code."""
        path = self._path
        try:
            with path.open("rb") as file:
                header = _read_header(file)
                parts = [file.read(min(size, _MAX_PART_BYTES)) for size in header["sizes"]]
            if header["checksum"] != self._checksum(header["origin"], parts):
                log.info("%s is out of date or damaged, so it is made again", path)
                return None
        except _UNREADABLE:
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        return parts

    def write(self, parts: Sequence[bytes]) -> None:
        origin = asdict(self._origin)
        header = {"origin": origin, "sizes": list(map(len, parts)), "checksum": self._checksum(origin, parts)}
        path = self._path
        try:
            path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with replacing(path) as file:
                file.writelines([_MAGIC, json.dumps(header).encode(), b"\n", *parts])
            _make_room(path.parent)
        except OSError as error:
            log.info("the next start will be as slow as this one, since nothing can be kept: %s", one_line(error))

    def _checksum(self, origin: JsonObject, parts: Sequence[bytes]) -> str:
        return _digest([self._path.name.encode(), code_version().encode(), json.dumps(origin).encode(), *parts])


def list_files(folder: Path) -> list[Path]:
    """Return the prepared files in a folder, the one that was used last at the end."""
    return by_last_use(folder, _NAME)


def read_origin(path: Path) -> Origin | None:
    """Return what a file was made from, or None if its header is damaged."""
    try:
        with path.open("rb") as file:
            return Origin(**_read_header(file)["origin"])
    except _UNREADABLE:
        return None


@cache
def code_version() -> str:
    """Return a digest of the libraries' versions and of our own source, which may change within a release."""
    package = Path(__file__).parents[2]
    sources = [path.read_bytes() for pattern in _OWN_CODE for path in sorted(package.glob(pattern))]
    return _digest([sys.byteorder.encode(), VERSION.encode(), *map(_installed_version, _LIBRARIES), *sources])


def _installed_version(library: str) -> bytes:
    """Return the name of a library's .dist-info folder, which has its version. `importlib.metadata` takes 20 ms."""
    spec = find_spec(library)
    assert spec and spec.origin
    initialiser = Path(spec.origin)
    records = sorted(path.name for path in initialiser.parents[1].glob(f"{library}-*-info"))
    return " ".join(records).encode() + initialiser.read_bytes()  # an editable install has no such folder


def _read_header(file: BinaryIO) -> JsonObject:
    if file.read(len(_MAGIC)) != _MAGIC:
        raise ValueError("it is of another format")
    header: JsonObject = json.loads(file.readline(_MAX_HEADER_BYTES))
    return header


def _digest(parts: Iterable[bytes]) -> str:
    digest = xxh3_128()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.hexdigest()


def _make_room(folder: Path) -> None:
    for path in list_files(folder)[:-MOST_FILES]:
        path.unlink(missing_ok=True)
    for path in folder.glob(f"*{UNFINISHED_SUFFIX}"):
        with suppress(OSError):  # its writer may have just finished
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
