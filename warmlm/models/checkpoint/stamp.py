"""Notices when a model's files change, so that two versions of a model are never mixed."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from warmlm.errors import StartupError

# Only what a load reads, since a training run may go on writing logs into the same folder.
_READ_FILES = re.compile(
    r".*\.(safetensors|safetensors\.index\.json|jinja|model|tiktoken)|.*config.*\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|merges|modules|chat_template)\.(json|txt)"
)
_READ_FOLDERS = re.compile(r"\d_\w+|additional_chat_templates")  # the first is sentence-transformers' modules

_Status = dict[str, tuple[int, ...]]


class FilesChanged(StartupError):
    """A model's files changed while they were being read."""


class Stamp:
    """The sizes and times of some files, at the moment before they were first read."""

    def __init__(self, name: str, *paths: Path) -> None:
        self._name = name
        self._statuses: dict[Path, _Status] = {}
        self.watch(*paths)

    def watch(self, *paths: Path) -> None:
        """Add files, or folders of a model's files, as they are now."""
        self._statuses = {path: _status(path) for path in paths} | self._statuses

    def changed(self) -> bool:
        return any(_status(path) != before for path, before in self._statuses.items())

    def verify(self) -> None:
        if self.changed():
            raise FilesChanged(f"the files of {self._name} changed while they were read; try again.")

    @contextmanager
    def verified(self) -> Iterator[None]:
        """Verify after a block. If the block fails too, the change is the error to report."""
        try:
            yield
        except Exception:
            self.verify()
            raise
        self.verify()


def _status(path: str | Path) -> _Status:
    """Return the status of a file, or of each file in a folder that a load reads. Each request calls this."""
    found: _Status = {}
    with suppress(OSError):  # a file that is missing has no entry
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            return {str(path): (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)}
        for name in os.listdir(path):
            if _READ_FILES.fullmatch(name) or _READ_FOLDERS.fullmatch(name):
                found |= _status(f"{path}/{name}")
    return found
