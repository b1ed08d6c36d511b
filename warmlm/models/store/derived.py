"""The quantised and packed weights in the cache folder."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from warmlm.cache.folder import Summary, _entries

_QUANTIZED = "quantized"
_QUANTIZED_FOLDER = re.compile(r"[0-9a-f]{32}-q[0-9](\.\w+)?")  # with a suffix while it is being written
_PACKED = "packed"  # weights in the CPU kernels' own layout, which are mapped into memory
_PACKED_FILE = re.compile(r"[0-9a-f]{32}\.packed")


def quantized_folder(root: Path, digest: str, bits: int) -> Path:
    return root / _QUANTIZED / f"{digest[:32]}-q{bits}"


def summarise(root: Path) -> list[Summary]:
    return _quantized(root) + _packed(root)


def clear(root: Path) -> int:
    summaries = summarise(root)
    for each in summaries:
        shutil.rmtree(each.folder) if each.folder.is_dir() else each.folder.unlink(missing_ok=True)
    return sum(each.nbytes for each in summaries)


def _quantized(root: Path) -> list[Summary]:
    summaries = []
    for folder in _entries(root / _QUANTIZED):
        with suppress(OSError):
            if _QUANTIZED_FOLDER.fullmatch(folder.name):
                nbytes = sum(path.stat().st_size for path in _entries(folder))
                summaries.append(Summary("quantised weights", folder, 0, nbytes, folder.stat().st_mtime))
    return summaries


def _packed(root: Path) -> list[Summary]:
    summaries = []
    for path in _entries(root / _PACKED):
        with suppress(OSError):
            if _PACKED_FILE.fullmatch(path.name):
                status = path.stat()
                summaries.append(Summary("packed weights", path, 0, status.st_size, status.st_mtime))
    return summaries
