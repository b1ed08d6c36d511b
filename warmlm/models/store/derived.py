"""The packed weights, prepared files and conversations in the cache folder. A model works without any of them."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmlm.cache import folder as kv_folder
from warmlm.kernels import mapped_files
from warmlm.models.store import prepared
from warmlm.models.store.names import UNNAMED
from warmlm.origin import Origin


@dataclass(frozen=True)
class Derived:
    """A file of packed weights, a prepared file such as a tokenizer, or a folder of one model's KV."""

    name: str  # of the model
    origin: Origin | None  # None if its header does not say
    path: Path
    is_packed: bool  # a prepared file counts as packed, since the next start makes it again too
    nbytes: int
    used: float
    tokens: int = 0

    @property
    def is_prepared(self) -> bool:
        return self.path.parent.name == prepared.FOLDER


def list_derived(cache_root: Path) -> list[Derived]:
    found = [
        Derived(each.model, each.origin, each.folder, False, each.nbytes, each.used, each.tokens)
        for each in kv_folder.summarise(cache_root)
    ]
    return found + list_packed(cache_root)


def list_packed(cache_root: Path) -> list[Derived]:
    readers = dict.fromkeys(mapped_files.list_files(cache_root / "packed"), mapped_files.read_origin)
    readers |= dict.fromkeys(prepared.list_files(cache_root / prepared.FOLDER), prepared.read_origin)
    found = []
    for path, read_origin in readers.items():
        with suppress(OSError):  # another process may be removing it
            origin = read_origin(path)
            status = path.stat()
            found.append(
                Derived(origin.name if origin else UNNAMED, origin, path, True, status.st_size, status.st_mtime)
            )
    return found


def delete_all(items: Collection[Derived]) -> int:
    """Return the bytes freed. A running server keeps the weights that it has mapped, and sees only cache misses."""
    for item in items:
        if item.is_packed:
            item.path.unlink(missing_ok=True)
        else:
            kv_folder.delete_files(item.path)
    return sum(item.nbytes for item in items)
