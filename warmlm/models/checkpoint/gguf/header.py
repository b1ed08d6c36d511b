"""Parses a GGUF file's header: its metadata, and where each tensor lies.

Every count and length is checked against the size of the file before it is used, so a damaged file is refused
without a large allocation. The `gguf` package's reader trusts them, and takes many seconds over a vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from xxhash import xxh3_128_digest

from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.gguf.names import MAGIC

MAX_ENTRIES = 2**16  # of metadata, and of tensors
MAX_VALUES = 2**22  # in all of a header's arrays; the largest vocabularies, with their merges, have 1.3 million
MAX_HEADER_BYTES = 2**27
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32
_LAZY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
_WINDOW_BYTES = 2**16
_LENGTH = struct.Struct("<Q")
_SCALAR_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class Bytes(Protocol):
    """A whole file, which need not be in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


class BadHeader(Exception):
    """The message completes a sentence about the file."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str  # ggml's name for it, such as Q4_K
    shape: tuple[int, ...]  # in numpy's order, with the columns last
    path: Path
    offset: int  # from the start of the file
    nbytes: int


@dataclass(frozen=True)
class Header:
    metadata: JsonObject
    tensors: list[TensorInfo]
    digest: bytes  # of all its bytes


@dataclass(frozen=True)
class Strings:
    """The first `count` strings of an array, as the file has them. Only building a tokenizer decodes a vocabulary."""

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            yield self.data[start:end].decode(errors="replace")

    def __getitem__(self, first: slice) -> "Strings":
        """Take a slice from the start, such as `[:100]`."""
        assert first.start is None and first.step is None
        return Strings(self.data, len(range(self.count)[first]))


def read_header(path: Path) -> Header:
    """Read one file's header, or raise `StartupError`."""
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise BadHeader("is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return parse_header(data, path)
    except OSError as error:
        raise StartupError(f"can't read {path}: {one_line(error)}.") from None
    except BadHeader as error:
        raise StartupError(f"{path} {error}.") from None


def parse_header(data: Bytes, path: Path) -> Header:
    """Parse the header of the file that has these bytes, or raise `BadHeader`."""
    cursor = _Cursor(data)
    cursor.take(len(MAGIC))
    version = cursor.integer("I")
    if version not in (2, 3):
        raise BadHeader(f"is GGUF version {version}, and warmlm reads little-endian files of versions 2 and 3")
    tensor_count = cursor.integer("Q")
    entry_count = cursor.integer("Q")
    if max(tensor_count, entry_count) > MAX_ENTRIES:
        raise _damaged(f"it lists more than {MAX_ENTRIES} tensors or keys")
    metadata: JsonObject = {}
    for _ in range(entry_count):
        key = cursor.string()
        metadata[key] = cursor.value(cursor.integer("I"), is_lazy=key in _LAZY_KEYS)
    entries = [cursor.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise _damaged("its alignment is not a positive number")
    start = cursor.position + -cursor.position % alignment
    tensors = [_located(name, shape, type_id, path, start + offset) for name, shape, type_id, offset in entries]
    _check_layout(tensors, len(data))
    return Header(metadata, tensors, xxh3_128_digest(data[0 : cursor.position]))


def _located(name: str, shape: tuple[int, ...], type_id: int, path: Path, offset: int) -> TensorInfo:
    try:
        tensor_type = GGMLQuantizationType(type_id)
    except ValueError:
        raise BadHeader(f"has the tensor {name[:100]!r} in type number {type_id}, which warmlm does not know") from None
    block_values, block_bytes = GGML_QUANT_SIZES[tensor_type]
    if 0 in shape or shape[-1] % block_values:
        raise _damaged(f"the tensor {name[:100]!r} has the shape {shape}, which is not whole blocks")
    return TensorInfo(name, tensor_type.name, shape, path, offset, math.prod(shape) // block_values * block_bytes)


def _check_layout(tensors: list[TensorInfo], file_bytes: int) -> None:
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if needed > file_bytes:
        raise BadHeader(f"is truncated or damaged: it has {file_bytes} of {needed} bytes; download it again")
    for first, second in pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
        if first.offset + first.nbytes > second.offset:
            raise _damaged(f"the tensors {first.name[:100]!r} and {second.name[:100]!r} overlap")


def _damaged(reason: str) -> BadHeader:
    return BadHeader(f"is truncated or damaged: {reason}; download it again")


class _Cursor:
    """Reads a header's fields in order."""

    def __init__(self, data: Bytes) -> None:
        self._data = data
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._values_left = MAX_VALUES
        self.position = 0

    def take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        if self.position > self._end:
            raise _damaged(f"its header goes on past byte {self._end}")
        return self._data[start : self.position]

    def integer(self, code: str) -> int:
        return int.from_bytes(self.take(struct.calcsize(f"<{code}")), "little")

    def string(self) -> str:
        (length,) = _LENGTH.unpack(self.take(_LENGTH.size))
        return self.take(length).decode(errors="replace")

    def value(self, type_id: int, is_lazy: bool) -> object:
        if type_id != GGUFValueType.ARRAY:
            return self._values(type_id, 1)[0]
        element_type = self.integer("I")
        count = self.integer("Q")
        is_strings = element_type == GGUFValueType.STRING
        return self._lazy_strings(count) if is_lazy and is_strings else self._values(element_type, count)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """Return a tensor's name, shape, type and offset from the start of the data."""
        name = self.string()
        dimensions = self.integer("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise _damaged(f"a tensor has {dimensions} dimensions")
        shape = [self.integer("Q") for _ in range(dimensions)]
        return name, tuple(reversed(shape)), self.integer("I"), self.integer("Q")

    def _lazy_strings(self, count: int) -> Strings:
        self._count_values(count)
        start = self.position
        left = count
        unpack = _LENGTH.unpack_from
        while left:
            window = self.take(max(_LENGTH.size, min(_WINDOW_BYTES, _LENGTH.size * left)))
            last = len(window) - _LENGTH.size
            offset = 0
            while left and offset <= last:
                offset += 8 + unpack(window, offset)[0]
                left -= 1
            self.position += offset - len(window)
        size = self.position - start
        self.position = start
        return Strings(self.take(size), count)

    def _count_values(self, count: int) -> None:
        self._values_left -= count
        if self._values_left < 0:
            raise _damaged(f"its metadata has more than {MAX_VALUES} values")

    def _values(self, type_id: int, count: int) -> list[object]:
        self._count_values(count)
        if type_id == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if type_id not in _SCALAR_CODES:
            raise _damaged(f"its metadata has a value of type {type_id}")
        layout = struct.Struct(f"<{count}{_SCALAR_CODES[GGUFValueType(type_id)]}")
        return list(layout.unpack(self.take(layout.size)))
