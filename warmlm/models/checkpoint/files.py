"""Reads the small files of a model's folder, and samples the large ones."""

import codecs
import json
from pathlib import Path

from warmlm.errors import StartupError, one_line
from warmlm.json_types import JsonObject

_MAX_FILE_BYTES = 2**28  # the largest tokenizers have about 35 MB
_MAX_TEXT_BYTES = 2**24  # of a template or a system prompt
_SAMPLES = 64
_SAMPLE_BYTES = 4096


def read_json(path: Path) -> JsonObject:
    """Read a JSON object. A file that is not there gives an empty one."""
    value = _parse(path, {})
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return value


def read_json_list(path: Path) -> list[JsonObject]:
    """Read a list of JSON objects. A file that is not there gives an empty list."""
    value = _parse(path, [])
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise StartupError(f"{path} does not hold a list of JSON objects.")
    return value


def _parse(path: Path, absent: object) -> object:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return absent
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"can't read {path}: {one_line(error)}.") from None


def read_file(path: Path, limit: int = _MAX_FILE_BYTES) -> bytes:
    """Read a small file, without the byte order mark that Windows editors put before text."""
    try:
        if path.stat().st_size > limit:
            raise ValueError(f"it has over {limit} bytes")
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {one_line(error)}.") from None


def read_text(path: Path) -> str:
    """Read a small UTF-8 file. Line ends stay as they are."""
    try:
        return read_file(path, _MAX_TEXT_BYTES).decode()
    except UnicodeError:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def fingerprint(path: Path) -> bytes:
    """Return bytes that change when a large file does, without reading all of it.

    Hashing gigabytes would slow every start. The Hub's cache names files by their hash, and other files are sampled.
    """
    target = path.resolve()
    if target.parent.name == "blobs":
        return target.name.encode()
    status = path.stat()
    return f"{path.name} {status.st_size} {status.st_mtime_ns}".encode() + sample(path)


def sample(path: Path) -> bytes:
    """Return evenly spaced pieces of a file. They tell two models apart, but they do not detect damage."""
    size = path.stat().st_size
    pieces = []
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            pieces.append(file.read(_SAMPLE_BYTES))
    return b"".join(pieces)
