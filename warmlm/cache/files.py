"""The disk cache's file format, which docs/cache.md describes.

These are safetensors files. We frame them ourselves because that library copies each tensor
while it holds the GIL, which would stall the inference thread.
"""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from warmlm.cache.rows import Rows, allocate

FORMAT_VERSION = "1"
SUFFIX = ".safetensors"
UNFINISHED_SUFFIX = ".partial"
_HEADER_LIMIT = 64 * 1024
_TOKEN_LIMIT = 4096


class BadFile(Exception):
    """Cut short, altered, or not one of ours."""


@dataclass(frozen=True)
class Header:
    model: str  # for people only
    prefix: str  # names the model's identity and every token before `start`
    start: int
    tokens: list[int]
    width: int

    @property
    def file_name(self) -> str:
        return f"{self.start:07d}-{_digest(self.prefix.encode(), _pack(self.tokens))[:32]}{SUFFIX}"


class PrefixHash:
    def __init__(self, identity: str) -> None:
        self._hash = hashlib.sha256(identity.encode())

    def extended(self, tokens: list[int]) -> "PrefixHash":
        longer = PrefixHash("")
        longer._hash = self._hash.copy()
        longer._hash.update(_pack(tokens))
        return longer

    def __str__(self) -> str:
        return self._hash.hexdigest()


def file_bytes(header: Header) -> int:
    return len(_head(header, "0" * 64)) + len(header.tokens) * (4 + header.width)


def write(path: Path, header: Header, rows: Rows) -> None:
    """The file appears whole or not at all. There is no fsync: after a power cut, the checksum decides."""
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
        if header.file_name != expected.file_name or header.width != expected.width:
            raise BadFile("it holds other tokens")
        rows = allocate(len(header.tokens), header.width)
        if file.readinto(rows.reshape(-1).data) != rows.size or _checksum(header, rows) != checksum:
            raise BadFile("its checksum is wrong")
    return rows


def _read_header(file: BinaryIO) -> tuple[Header, str]:
    try:
        size = int.from_bytes(file.read(8), "little")
        layout = json.loads(file.read(min(size, _HEADER_LIMIT)))
        about, (count, width) = layout["__metadata__"], layout["kv"]["shape"]
        if about["format"] != FORMAT_VERSION:
            raise BadFile(f"it has format {about['format']}")
        if not 0 < count <= _TOKEN_LIMIT or os.fstat(file.fileno()).st_size != 8 + size + count * (4 + width):
            raise BadFile("its size is wrong")
        tokens = np.frombuffer(file.read(4 * count), "<i4").tolist()
        header = Header(str(about["model"]), str(about["prefix"]), int(about["start"]), tokens, int(width))
        return header, about["checksum"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadFile("its header is malformed") from error


def _head(header: Header, checksum: str) -> bytes:
    count, width = len(header.tokens), header.width
    about = {"format": FORMAT_VERSION, "model": header.model, "prefix": header.prefix, "start": str(header.start)}
    layout = {
        "__metadata__": {**about, "checksum": checksum},
        "tokens": {"dtype": "I32", "shape": [count], "data_offsets": [0, 4 * count]},
        "kv": {"dtype": "U8", "shape": [count, width], "data_offsets": [4 * count, count * (4 + width)]},
    }
    text = json.dumps(layout, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _checksum(header: Header, rows: Rows) -> str:
    return _digest(header.prefix.encode(), _pack(header.tokens), rows.reshape(-1).data)


def _digest(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _pack(tokens: list[int]) -> bytes:
    return np.array(tokens, "<i4").tobytes()
