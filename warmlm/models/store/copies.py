"""The quantised copies that --quantize keeps, so that a second start is as quick as a ready-quantised model's.

A copy is an ordinary mlx-lm folder with the original's tokenizer, so it can be served after the original is removed.
"""

import fcntl
import json
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import BetweenSteps, Checkpoint, ReadOptions, files_digest
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.safetensors import SMALL_FILES, FolderCheckpoint, sentence_modules
from warmlm.models.families.bert_types import BERT_TYPES
from warmlm.models.store.derived import quantized_folder
from warmlm.settings import public_name

if TYPE_CHECKING:
    from mlx import nn

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
DIRECTIONS = "principal.safetensors"  # only a calibrated copy has it
_MANIFEST = "warmlm.json"
_SOURCE_FINGERPRINT = "source.fingerprint"
_FINISHED = re.compile(r"[0-9a-f]{32}-q[0-9]")
_UNFINISHED = re.compile(_FINISHED.pattern + r"\.\w+")
_CHUNK_BYTES = 8 * 2**20
_READS_IMAGES = ("idefics3", "smolvlm")


class QuantizedCopy(FolderCheckpoint):
    """A kept copy. Its weights are checked against their checksum before they are used."""

    def __init__(
        self, name: str, path: Path, overrides: Mapping[str, object] | None = None, *, as_original: bool = False
    ) -> None:
        """With `as_original`, the copy has the fingerprint of its original, and so finds the same disk cache."""
        super().__init__(name, path, overrides)
        self._as_original = as_original

    def fingerprint(self) -> bytes:
        return (self.path / _SOURCE_FINGERPRINT).read_bytes() if self._as_original else super().fingerprint()

    def read_model(self, options: ReadOptions) -> "nn.Module":
        from warmlm.models.quantize.principal import load_directions

        expected = read_json(self.path / _MANIFEST).get("crc32")
        if expected is not None and expected != _checksum(self.path, options.between_steps):
            raise StartupError(
                f"the quantised weights in {self.path} are damaged; remove them, and quantise the original again."
            )
        model = super().read_model(options)
        if (self.path / DIRECTIONS).exists():
            load_directions(model, self.path / DIRECTIONS)
        return model


def copy_folder(cache_root: Path, original: Checkpoint, kind: Kind, bits: int, *, calibrated: bool = False) -> Path:
    """Return where the copy belongs. Its name covers the files, the overrides and the parts of the model that load."""
    config = original.config
    overrides = dict(config.overrides)
    if kind is Kind.EMBEDDER and config.model_type in BERT_TYPES:
        overrides["architectures"] = []
    if config.model_type in _READS_IMAGES:
        overrides["vision"] = True
    if config.model_type == "ernie4_5_moe":
        overrides["selection_bias"] = True  # earlier copies lack that tensor
    if calibrated:
        overrides["calibrated"] = True
    return quantized_folder(cache_root, files_digest([original], overrides), bits)


def list_copies(cache_root: Path) -> list[Path]:
    """Return the folders of the finished copies, the newest last."""
    found = [path for path in _entries(cache_root) if _FINISHED.fullmatch(path.name)]
    return sorted(found, key=lambda folder: folder.stat().st_mtime)


def is_copy(folder: Path) -> bool:
    """Return whether the folder is a copy that `complete` has been through."""
    return (folder / _MANIFEST).exists()


def bits_of(folder: Path) -> int:
    return int(folder.name[-1])


def name_of(folder: Path) -> str | None:
    """Return the name that a copy is served by, such as owner/name:4bit, or None if it can't be served alone."""
    with suppress(StartupError):
        original = read_json(folder / _MANIFEST).get("original")
        if original:
            return f"{original}:{bits_of(folder)}bit"
    return None


def find_copy(cache_root: Path, name: str) -> Path | None:
    """Return the newest copy of this name."""
    found = [folder for folder in list_copies(cache_root) if name_of(folder) == name]
    return found[-1] if found else None


def write_copy(folder: Path, nbytes: int, fill: Callable[[Path], None]) -> None:
    """Create a copy, whole or not at all. `fill` writes its files into the folder that it is given."""
    folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    if shutil.disk_usage(folder.parent).free < 2 * nbytes:
        raise OSError("it would take more than half of the free space")
    unfinished = Path(tempfile.mkdtemp(prefix=f"{folder.name}.", dir=folder.parent))
    try:
        with _locked(unfinished):
            fill(unfinished)
            unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def complete(folder: Path, original: Checkpoint, between_steps: BetweenSteps) -> None:
    """Give a copy the original's small files, a name and a checksum. Earlier versions kept none of these."""
    if is_copy(folder):
        return
    for source in _small_files(original.path):
        target = folder / source.relative_to(original.path)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
    (folder / _SOURCE_FINGERPRINT).write_bytes(original.fingerprint())
    manifest = {
        "original": None if original.config.overrides else public_name(original.name),
        "crc32": _checksum(folder, between_steps),
    }
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        json.dump(manifest, file)
    os.replace(file.name, folder / _MANIFEST)


def remove_abandoned(cache_root: Path) -> None:
    """Remove the unfinished copies of processes that were killed. A living writer holds a lock on its folder."""
    for path in _entries(cache_root):
        if _UNFINISHED.fullmatch(path.name):
            with suppress(OSError), _locked(path):
                shutil.rmtree(path)


def _entries(cache_root: Path) -> list[Path]:
    try:
        return sorted(quantized_folder(cache_root, "", 0).parent.iterdir())
    except OSError:
        return []


def _small_files(folder: Path) -> list[Path]:
    """Return the files of the tokenizer, the templates and sentence-transformers."""
    subfolders = {*sentence_modules(folder).values(), folder / "additional_chat_templates"}
    places = {folder} | {path for path in subfolders if path.parent == folder and path.name != ".."}
    found = [path for place in places for pattern in SMALL_FILES for path in place.glob(pattern)]
    own = [folder / name for name in ("config.json", "hf_quant_config.json", "model.safetensors.index.json", _MANIFEST)]
    return [path for path in found if path.is_file() and path not in own]


def _checksum(folder: Path, between_steps: BetweenSteps) -> int | None:
    checksum = 0
    try:
        for path in (folder / WEIGHTS, *folder.glob(DIRECTIONS)):
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    checksum = zlib.crc32(chunk, checksum)
                    between_steps()
    except OSError:
        return None
    return checksum


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock that the system drops when this process dies. Raise `BlockingIOError` if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
