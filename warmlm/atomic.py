"""Writes a file so that a reader sees all of the old version, or all of the new one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

UNFINISHED_SUFFIX = ".partial"  # of the file that a killed process leaves behind


@contextmanager
def replacing(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Give a new file that only this user can read. It takes the place of `path` if the block succeeds.

    With `durable`, its contents reach the disk first.
    """
    descriptor, unfinished = tempfile.mkstemp(UNFINISHED_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)
