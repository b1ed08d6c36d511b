"""The disk cache's file format, which docs/cache.md describes.

These are safetensors files. We frame them ourselves because that library copies each tensor
while it holds the GIL, which would stall the inference thread.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING

from warmlm.atomic import replacing
from warmlm.cache.identity import Identity

if TYPE_CHECKING:
    from warmlm.cache.rows import Rows

FORMAT_VERSION = "2"
SUFFIX = ".safetensors"
_HEADER_LIMIT = 64 * 1024
_TOKEN_LIMIT = 4096


class BadFile(Exception):
    """The file is truncated, corrupt, or not one of ours."""


@dataclass(frozen=True)
class Frame:
    """What a cache file of any format version holds before its rows."""

    metadata: dict[str, str]
    tokens: list[int]
    width: int  # of a row, in bytes


@dataclass(frozen=True)
class Header:
    identity: Identity
    prefix: str  # a hash of the identity and of every token before `start`
    start: int
    tokens: list[int]
    width: int
    since: int = 0  # for a snapshot that builds on an earlier one, the position of that one

    @property
    def file_name(self) -> str:
        return file_name(self.start, self.prefix, self.tokens)


class PrefixHash:
    """A running hash of an identity's digest and then of tokens."""

    def __init__(self, seed: str) -> None:
        self._hash = hashlib.sha256(seed.encode())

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


def file_name(start: int, prefix: str, tokens: list[int]) -> str:
    return f"{start:07d}-{_digest(prefix.encode(), _pack(tokens))[:32]}{SUFFIX}"


def file_bytes(header: Header) -> int:
    return len(_serialise(header, "0" * 64)) + len(header.tokens) * (4 + header.width)


def write(path: Path, header: Header, rows: "Rows") -> None:
    """Write a file atomically. There is no fsync: the checksum catches a file that a power cut has damaged."""
    with replacing(path) as file:
        file.write(_serialise(header, _checksum(header, rows)) + _pack(header.tokens))
        file.write(rows.reshape(-1).data)


def read(path: Path, expected: Header) -> "Rows":
    from warmlm.cache.rows import allocate  # numpy would double the time of `warmlm list`

    with open_file(path) as (frame, file):
        header = _header_of(frame)
        if header.file_name != expected.file_name or (header.width, header.since) != (expected.width, expected.since):
            raise BadFile("it holds other tokens")
        rows = allocate(len(header.tokens), header.width)
        size = file.readinto(rows.reshape(-1).data)
        if size != rows.size or _checksum(header, rows) != frame.metadata["checksum"]:
            raise BadFile("its checksum is wrong")
    return rows


def read_header(path: Path) -> Header:
    with open_file(path) as (frame, _):
        header = _header_of(frame)
        if header.file_name != path.name:
            raise BadFile("its name does not match its tokens")
    return header


@contextmanager
def open_file(path: Path) -> Iterator[tuple[Frame, BufferedReader]]:
    """Yield a file's frame, and the file at its first row. An error of parsing in the block becomes `BadFile`."""
    with path.open("rb") as file:
        try:
            size = int.from_bytes(file.read(8), "little")
            layout = json.loads(file.read(min(size, _HEADER_LIMIT)))
            count, width = layout["kv"]["shape"]
            if not 0 < count <= _TOKEN_LIMIT or os.fstat(file.fileno()).st_size != 8 + size + count * (4 + width):
                raise BadFile("its size is wrong")
            tokens = list(struct.unpack(f"<{count}i", file.read(4 * count)))
            metadata = {key: str(value) for key, value in dict(layout["__metadata__"]).items()}
            yield Frame(metadata, tokens, int(width)), file
        except (ValueError, LookupError, TypeError, OverflowError, struct.error, RecursionError) as error:
            raise BadFile("its header is malformed") from error


def _header_of(frame: Frame) -> Header:
    metadata = frame.metadata
    if metadata["format"] != FORMAT_VERSION:
        raise BadFile(f"it has format {metadata['format']}")
    start = int(metadata["start"])
    since = int(metadata["since"])
    if not 0 <= since < max(start, 1):
        raise BadFile("it builds on a later snapshot")
    return Header(Identity.from_json(metadata["identity"]), metadata["prefix"], start, frame.tokens, frame.width, since)


def _serialise(header: Header, checksum: str) -> bytes:
    count = len(header.tokens)
    width = header.width
    layout = {
        "__metadata__": {
            "format": FORMAT_VERSION,
            "model": header.identity.origin.name,
            "identity": header.identity.to_json(),
            "prefix": header.prefix,
            "start": str(header.start),
            "since": str(header.since),
            "checksum": checksum,
        },
        "tokens": {"dtype": "I32", "shape": [count], "data_offsets": [0, 4 * count]},
        "kv": {"dtype": "U8", "shape": [count, width], "data_offsets": [4 * count, count * (4 + width)]},
    }
    text = json.dumps(layout, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _checksum(header: Header, rows: "Rows") -> str:
    return _digest(header.prefix.encode(), _pack(header.tokens), rows.reshape(-1).data, str(header.since).encode())


def _digest(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _pack(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}i", *tokens)
