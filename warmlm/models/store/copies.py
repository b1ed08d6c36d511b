"""The quantised copies that --quantize keeps, so that a second start is as quick as a ready-quantised model's.

A copy is an ordinary mlx-lm folder with the original's tokenizer, so it can be served after the original is removed.
It may then be all that the user has of a model, so only `warmlm rm` deletes one.
"""

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xxhash import xxh3_64

from warmlm.atomic import replacing
from warmlm.errors import StartupError, one_line
from warmlm.migrations.copy_manifest import fails_crc, infer_origin
from warmlm.models.checkpoint.base import BetweenSteps, Checkpoint, ReadOptions, files_digest
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.safetensors import SMALL_FILES, FolderCheckpoint, sentence_modules
from warmlm.models.families.bert_types import BERT_TYPES
from warmlm.models.store.names import UNNAMED
from warmlm.origin import Origin
from warmlm.settings import public_name

if TYPE_CHECKING:
    from mlx import nn

WEIGHTS = "model.safetensors"
DIRECTIONS = "principal.safetensors"  # only a calibrated copy may have it
_MANIFEST = "warmlm.json"
_SOURCE_FINGERPRINT = "source.fingerprint"
_COPIES = "quantized"
_FINISHED = re.compile(r"[0-9a-f]{32}-q[0-9]")
_UNFINISHED = re.compile(_FINISHED.pattern + r"\.\w+")
_CHUNK_BYTES = 2**20
_READS_IMAGES = ("idefics3", "smolvlm")


class DamagedCopy(StartupError):
    """A copy's weights were read to their end, and do not match their checksum."""


class QuantizedCopy(FolderCheckpoint):
    """A kept copy. Its weights are checked against their checksum before they are used."""

    def __init__(
        self, name: str, path: Path, overrides: Mapping[str, object] | None = None, *, as_original: bool = False
    ) -> None:
        """With `as_original`, the copy has the fingerprint of its original, and so finds the same disk cache."""
        super().__init__(name, path, overrides)
        self.origin = _read_origin(path)
        self._source_fingerprint = (path / _SOURCE_FINGERPRINT).read_bytes() if as_original else None

    def fingerprint(self) -> bytes:
        self.stamp.verify()
        return self._source_fingerprint or super().fingerprint()

    def read_model(self, options: ReadOptions) -> "nn.Module":
        from warmlm.models.quantize.principal import load_directions

        manifest = read_json(self.path / _MANIFEST)
        chunks = _chunks(self.path, options.between_steps)
        try:
            is_damaged = manifest["xxh3"] != _checksum(chunks) if "xxh3" in manifest else fails_crc(manifest, chunks)
        except OSError as error:
            raise StartupError(f"can't read the quantised copy of {self.name}: {one_line(error)}.") from None
        if is_damaged:
            raise DamagedCopy(f"the quantised weights in {self.path} are damaged; quantise the original again.")
        model = super().read_model(options)
        if (self.path / DIRECTIONS).exists():
            load_directions(model, self.path / DIRECTIONS)
        return model


@dataclass(frozen=True)
class Copy:
    """A finished copy, as it is listed."""

    folder: Path
    origin: Origin | None  # A copy that has no readable manifest can't be served without its original.

    @property
    def bits(self) -> int:
        return int(self.folder.name[-1])

    @property
    def short_name(self) -> str:
        """The name that other copies may share, such as owner/name:4bit."""
        return f"{self.origin.name if self.origin else UNNAMED}:{self.bits}bit"

    @property
    def long_name(self) -> str:
        return f"{self.short_name}-{self.folder.name[:8]}"


def copy_folder(cache_root: Path, original: Checkpoint, kind: Kind, bits: int, *, calibrated: bool = False) -> Path:
    """Return where the copy belongs. Its name covers the files, the overrides and the parts of the model that load."""
    config = original.config
    overrides = dict(config.overrides)
    if kind is Kind.EMBEDDER and config.model_type in BERT_TYPES:
        overrides["architectures"] = []
    if config.model_type in _READS_IMAGES:
        overrides["vision"] = True
    if config.model_type == "ernie4_5_moe":
        overrides["selection_bias"] = True  # a copy whose name does not cover this lacks that tensor
    if calibrated:
        overrides["calibrated"] = True
    return cache_root / _COPIES / f"{files_digest([original], overrides)[:32]}-q{bits}"


def list_copies(cache_root: Path) -> list[Copy]:
    """Return the finished copies, the newest last."""
    times = {}
    for folder in _folders(cache_root, _FINISHED):
        with suppress(OSError):  # another process may be removing it
            origin = None
            with suppress(StartupError):
                origin = _read_origin(folder)
            times[Copy(folder, origin)] = folder.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__)


def name_copies(cache_root: Path) -> dict[str, Copy]:
    """Return every copy under a name of its own. The newest copy of a model has the short name."""
    copies = list_copies(cache_root)
    named = {}
    for copy in copies:
        namesakes = _namesakes(copies, copy.short_name)
        has_short_name = _are_of_one_model(namesakes) and copy == namesakes[-1]
        named[copy.short_name if has_short_name else copy.long_name] = copy
    return named


def find_copies(cache_root: Path, name: str) -> list[Copy]:
    """Return the copies that a name may mean, the newest last. Refuse a short name that several models share."""
    copies = list_copies(cache_root)
    namesakes = _namesakes(copies, name)
    if namesakes and not _are_of_one_model(namesakes):
        choices = ", ".join(copy.long_name for copy in namesakes)
        raise StartupError(f"{name} is the name of copies of different models; give one of these: {choices}.")
    return namesakes or [copy for copy in copies if copy.long_name == name]


def find_stand_in(cache_root: Path, name: str, bits: int, effort: str | None) -> Copy | None:
    """Return the copy that --quantize would use if the original of this name were still there."""
    origins = {copy: copy.origin for copy in find_copies(cache_root, f"{name}:{bits}bit") if copy.origin}
    newest_first = list(reversed(origins.values()))
    for checkpoint in dict.fromkeys(origin.checkpoint for origin in newest_first):
        by_kind = {origin.calibrated: copy for copy, origin in origins.items() if origin.checkpoint == checkpoint}
        for calibrated in kinds_for(effort):
            if calibrated in by_kind:
                return by_kind[calibrated]
    return None


def kinds_for(effort: str | None) -> list[bool]:
    """Return which copies suit --quantize-effort, the best first. True is a calibrated one, and False a rounded one."""
    return {"high": [True], "none": [False]}.get(effort or "", [True, False])


def is_copy(folder: Path) -> bool:
    """Return whether the folder is a copy that `complete` has been through."""
    return (folder / _MANIFEST).exists()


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


def complete(folder: Path, original: Checkpoint, bits: int, calibrated: bool, between_steps: BetweenSteps) -> None:
    """Give quantised weights the original's small files, and a manifest with their origin and their checksum."""
    for source in _small_files(original.path):
        target = folder / source.relative_to(original.path)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)
    (folder / _SOURCE_FINGERPRINT).write_bytes(original.fingerprint())
    files = files_digest([original], original.config.overrides)
    origin = Origin(public_name(original.name), files_digest([original]), files, bits, calibrated)
    manifest = {"origin": asdict(origin), "xxh3": _checksum(_chunks(folder, between_steps))}
    original.stamp.verify()
    with replacing(folder / _MANIFEST) as file:
        file.write(json.dumps(manifest).encode())


def remove_abandoned(cache_root: Path) -> None:
    """Remove the unfinished copies of processes that were killed. A living writer holds a lock on its folder."""
    for folder in _folders(cache_root, _UNFINISHED):
        with suppress(OSError), _locked(folder):
            shutil.rmtree(folder)


def _namesakes(copies: list[Copy], short_name: str) -> list[Copy]:
    """A copy that was made with --model-config is not the model that its short name stands for."""
    unchanged = [copy for copy in copies if copy.origin and copy.origin.files == copy.origin.checkpoint]
    return [copy for copy in unchanged if copy.short_name == short_name]


def _are_of_one_model(namesakes: list[Copy]) -> bool:
    """The revisions of a repository are one model. Folders that share a name may have nothing else in common."""
    origins = [copy.origin for copy in namesakes if copy.origin]
    return len({origin.name if "/" in origin.name else origin.checkpoint for origin in origins}) == 1


def _read_origin(folder: Path) -> Origin | None:
    manifest = read_json(folder / _MANIFEST)
    if not manifest:
        return None
    try:
        if "origin" in manifest:
            return Origin(**manifest["origin"])
        return infer_origin(folder, manifest)
    except (OSError, TypeError, KeyError) as error:
        raise StartupError(f"can't read the manifest in {folder}: {one_line(error)}.") from None


def _folders(cache_root: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return [path for path in sorted((cache_root / _COPIES).iterdir()) if pattern.fullmatch(path.name)]
    except OSError:
        return []


def _small_files(folder: Path) -> list[Path]:
    """Return the files of the tokenizer, the templates and sentence-transformers."""
    subfolders = {*sentence_modules(folder).values(), folder / "additional_chat_templates"}
    places = {folder} | {path for path in subfolders if path.parent == folder and path.name != ".."}
    found = [path for place in places for pattern in SMALL_FILES for path in place.glob(pattern)]
    own = [folder / name for name in ("config.json", "hf_quant_config.json", "model.safetensors.index.json", _MANIFEST)]
    return [path for path in found if path.is_file() and path not in own]


def _chunks(folder: Path, between_steps: BetweenSteps) -> Iterator[bytes]:
    """Yield all that a copy's checksum covers."""
    present = os.listdir(folder)
    for name in (WEIGHTS, DIRECTIONS):
        if name in present:
            with (folder / name).open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    yield chunk
                    between_steps()


def _checksum(chunks: Iterator[bytes]) -> str:
    digest = xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock that the system drops when this process dies. Raise `BlockingIOError` if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
