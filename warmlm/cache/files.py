"""The disk cache's file format, which docs/cache.md describes.

These are safetensors files. We frame them ourselves because that library copies each tensor
while it holds the GIL, which would stall the inference thread.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from warmlm.cache.rows import Rows, allocate

FORMAT_VERSION = "1"
_PARTIAL_SNAPSHOT_FORMAT = "1.1"  # so that a release that would take the snapshot for a whole one skips it
SUFFIX = ".safetensors"
UNFINISHED_SUFFIX = ".partial"
_HEADER_LIMIT = 64 * 1024
_TOKEN_LIMIT = 4096


class BadFile(Exception):
    """The file is cut short, altered, or not one of ours."""


@dataclass(frozen=True)
class Header:
    model: str  # the model's name, as `cache list` shows it
    prefix: str  # names the model's identity and every token before `start`
    start: int
    tokens: list[int]
    width: int
    since: int = 0  # for a snapshot that builds on an earlier one, the position of that one
    checkpoint: str = ""  # names the weights and settings, whatever the arithmetic; the first release wrote none

    @property
    def file_name(self) -> str:
        return f"{self.start:07d}-{_digest(self.prefix.encode(), _pack(self.tokens))[:32]}{SUFFIX}"


class PrefixHash:
    """A running hash of a model's identity and then of tokens."""

    def __init__(self, identity: str) -> None:
        self._hash = hashlib.sha256(identity.encode())

    def extended(self, tokens: list[int]) -> "PrefixHash":
        longer = PrefixHash("")
        longer._hash = self._hash.copy()
        longer._hash.update(_pack(tokens))
        return longer

    def along(self, tokens: list[int], counts: Iterable[int]) -> Iterator[tuple[int, str]]:
        """Yield each of the ascending `counts` with the hash after that many of `tokens`."""
        running = self._hash.copy()
        packed = _pack(tokens)
        done = 0
        for count in counts:
            running.update(packed[4 * done : 4 * count])
            done = count
            yield count, running.hexdigest()

    def __str__(self) -> str:
        return self._hash.hexdigest()


def file_bytes(header: Header) -> int:
    return len(_head(header, "0" * 64)) + len(header.tokens) * (4 + header.width)


def write(path: Path, header: Header, rows: Rows) -> None:
    """Write a file that appears whole or not at all. There is no fsync: after a power cut, the checksum decides."""
    descriptor, unfinished = tempfile.mkstemp(UNFINISHED_SUFFIX, dir=path.parent)  # readable by this user only
    try:
        with open(descriptor, "wb") as file:
            file.write(_head(header, _checksum(header, rows)) + _pack(header.tokens))
            file.write(rows.reshape(-1).data)
        os.replace(unfinished, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(unfinished)
        raise


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        return _read_header(file)[0]


def read(path: Path, expected: Header) -> Rows:
    with path.open("rb") as file:
        header, checksum = _read_header(file)
        if header.file_name != expected.file_name or (header.width, header.since) != (expected.width, expected.since):
            raise BadFile("it holds other tokens")
        rows = allocate(len(header.tokens), header.width)
        if file.readinto(rows.reshape(-1).data) != rows.size or _checksum(header, rows) != checksum:
            raise BadFile("its checksum is wrong")
    return rows


def _read_header(file: BinaryIO) -> tuple[Header, str]:
    try:
        size = int.from_bytes(file.read(8), "little")
        layout = json.loads(file.read(min(size, _HEADER_LIMIT)))
        about = layout["__metadata__"]
        count, width = layout["kv"]["shape"]
        if about["format"] not in (FORMAT_VERSION, _PARTIAL_SNAPSHOT_FORMAT):
            raise BadFile(f"it has format {about['format']}")
        if not 0 < count <= _TOKEN_LIMIT or os.fstat(file.fileno()).st_size != 8 + size + count * (4 + width):
            raise BadFile("its size is wrong")
        tokens = np.frombuffer(file.read(4 * count), "<i4").tolist()
        start = int(about["start"])
        since = int(about["since"]) if about["format"] == _PARTIAL_SNAPSHOT_FORMAT else 0
        if not 0 <= since < max(start, 1):
            raise BadFile("it builds on a later snapshot")
        checkpoint = str(about.get("checkpoint", ""))
        header = Header(str(about["model"]), str(about["prefix"]), start, tokens, int(width), since, checkpoint)
        return header, about["checksum"]
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise BadFile("its header is malformed") from error


def _head(header: Header, checksum: str) -> bytes:
    count = len(header.tokens)
    width = header.width
    about = {"format": FORMAT_VERSION, "model": header.model, "prefix": header.prefix, "start": str(header.start)}
    if header.since:
        about |= {"format": _PARTIAL_SNAPSHOT_FORMAT, "since": str(header.since)}
    if header.checkpoint:
        about["checkpoint"] = header.checkpoint
    layout = {
        "__metadata__": {**about, "checksum": checksum},
        "tokens": {"dtype": "I32", "shape": [count], "data_offsets": [0, 4 * count]},
        "kv": {"dtype": "U8", "shape": [count, width], "data_offsets": [4 * count, count * (4 + width)]},
    }
    text = json.dumps(layout, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _checksum(header: Header, rows: Rows) -> str:
    since = str(header.since).encode() if header.since else b""
    return _digest(header.prefix.encode(), _pack(header.tokens), rows.reshape(-1).data, since)


def _digest(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _pack(tokens: list[int]) -> bytes:
    return np.array(tokens, "<i4").tobytes()
