"""The names and headers of the files that hold packed weights. Importing this module is cheap."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

from warmlm.origin import Origin
from warmlm.recency import by_last_use

HEADER_BYTES = 4096  # the magic, and the origin as JSON that is padded with spaces

_MAGIC = b"warmlm packed weights 1\n"
_MAX_NAME_LENGTH = 250  # JSON takes up to 12 bytes for a character
_NAME = re.compile(r"[0-9a-f]{32}\.packed")


def header_for(origin: Origin) -> bytes:
    values = asdict(replace(origin, name=origin.name[-_MAX_NAME_LENGTH:]))
    return (_MAGIC + json.dumps(values).encode()).ljust(HEADER_BYTES)


def read_origin(path: Path) -> Origin | None:
    """Return what a file was packed from, or None if it does not begin with a header."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    try:
        return Origin(**json.loads(header.removeprefix(_MAGIC)))
    except (ValueError, TypeError, RecursionError):
        return None


def list_files(folder: Path) -> list[Path]:
    """Return the files of packed weights in a folder, the one that was used last at the end."""
    return by_last_use(folder, _NAME)
