"""Keeps what the user typed, in a file that only they can read.

The file has one JSON string to a line. readline's own format can't hold a pasted text of several lines.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from warmlm import machine
from warmlm.atomic import replacing
from warmlm.cli.terminal import warn

MAX_ENTRIES = 500
MAX_ENTRY_BYTES = 8192  # as stored; a longer entry is not kept


class History:
    def __init__(self, *, is_on: bool) -> None:
        state = os.environ.get("XDG_STATE_HOME") or machine.home_folder() / ".local/state"
        self.path = Path(state) / "warmlm/history"
        self.is_on = is_on and not self.path.is_relative_to(machine.NOWHERE)

    def read(self) -> list[str]:
        """Return the entries, the oldest first. A damaged line is skipped."""
        entries = []
        with suppress(OSError), self.path.open(encoding="utf-8-sig", errors="replace") as file:
            for line in file.readlines(MAX_ENTRIES * MAX_ENTRY_BYTES):
                with suppress(ValueError, RecursionError):
                    entries.append(json.loads(line))
        return [entry for entry in entries if isinstance(entry, str) and "\0" not in entry]

    def add(self, entry: str) -> None:
        """Store an entry at once. The file is read again first, since another chat may have added to it."""
        if not self.is_on or not entry.strip() or len(_line(entry)) > MAX_ENTRY_BYTES:
            return
        entries = [earlier for earlier in self.read() if earlier != entry]
        entries.append(entry)
        try:
            self._write(entries[-MAX_ENTRIES:])
        except OSError as error:
            self.is_on = False
            warn(f"can't keep the history in {self.path}: {error.strerror}.")

    def _write(self, entries: list[str]) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(self.path) as file:
            file.writelines(map(_line, entries))


def _line(entry: str) -> bytes:
    return json.dumps(entry, ensure_ascii=False).encode(errors="replace") + b"\n"
