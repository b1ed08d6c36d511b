"""Lists cached files by their last use, which their modification time records."""

import re
from contextlib import suppress
from pathlib import Path


def by_last_use(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """Return a folder's files with such a name, the one that was used last at the end."""
    used = {}
    for path in folder.glob("*"):
        if name.fullmatch(path.name):
            with suppress(OSError):  # another process may be removing it
                used[path] = path.stat().st_mtime_ns
    return sorted(used, key=used.__getitem__)
