"""The models on this machine: lists, downloads and removes them. Nothing here imports MLX."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import scan_cache_dir

from warmlm.errors import StartupError, one_line
from warmlm.models.checkpoint.base import do_nothing
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.safetensors import FolderCheckpoint, is_whole
from warmlm.models.store import copies, hub
from warmlm.models.store.download import Progress
from warmlm.models.store.resolver import is_path

Source = Literal["download", "quantized", "local"]

_WRITING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Entry:
    name: str  # for people, and for a request's `model`
    location: str  # its path, so that `open_checkpoint` never needs the network
    nbytes: int
    modified: float
    source: Source


def list_models(cache_root: Path) -> list[Entry]:
    """Return the finished downloads and the quantised copies, by name."""
    downloads = {repo: hub.find_download(repo, None) for repo in hub.downloaded_repos()}
    entries = {}
    for repo, folder in downloads.items():
        if folder and _is_language_model(repo, folder):
            _adopt_copies(repo, folder, cache_root)
            entries[repo] = _entry(repo, str(folder), _without_ggufs(folder), "download")
        for file in hub.downloaded_ggufs(repo):
            entry = _gguf_download(repo, file)
            entries[entry.name] = entry
    for folder in copies.list_copies(cache_root):
        name = copies.name_of(folder)
        if name:
            entries[name] = _entry(name, str(folder), folder.rglob("*"), "quantized")
    return [entries[name] for name in sorted(entries)]


def list_folder(models_dir: Path) -> list[Entry]:
    """Return the models in a folder, each under its own folder's or file's name. It looks two folders deep."""
    if not models_dir.is_dir():
        raise StartupError(f"there is no folder {models_dir}.")
    return _models_in(models_dir.absolute(), depth=2)


def _models_in(folder: Path, depth: int) -> list[Entry]:
    paths = _visible(folder)
    files = [folder / name for name in gguf_names.models_among(path.name for path in paths if path.is_file())]
    entries = [_entry(file.name, str(file), _parts(file), "local") for file in files if not gguf_names.is_helper(file)]
    for path in paths if depth else ():
        if _is_model(path):
            entries.append(_entry(path.name, str(path), path.iterdir(), "local"))
        else:
            entries += _models_in(path, depth - 1)
    return entries


def pull(
    name: str,
    *,
    revision: str | None = None,
    memory_limit: int | None = None,
    quantize: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Entry:
    """Download a model, or bring a download up to date. An exception that `progress` raises cancels it."""
    if is_path(name):
        raise StartupError(f"{name} is a path; give a Hub id such as owner/name.")
    path = hub.download(name, revision, hub.Limits(memory_limit, quantize, device), progress=progress)
    repo = hub.split_name(name)[0]
    return _gguf_download(repo, path) if path.is_file() else _entry(repo, str(path), _without_ggufs(path), "download")


def remove(name: str, cache_root: Path) -> int:
    """Remove a download, finished or not, or a quantised copy. Return the bytes that were freed."""
    try:
        kept = [folder for folder in copies.list_copies(cache_root) if copies.name_of(folder) == name]
        if kept:
            return sum(map(_remove_folder, kept))
        repo, tag = hub.split_name(name)
        if not tag and repo in hub.downloaded_repos():
            return _remove_download(repo, cache_root)
        files = gguf_names.with_tag(map(str, hub.downloaded_ggufs(repo)), tag) if tag else []
        if files:
            return _remove_gguf(repo, Path(files[0]), cache_root)
    except OSError as error:
        raise StartupError(f"can't remove {name}: {one_line(error)}.") from None
    raise StartupError(f"there is no download or quantised copy named {name}; `warmlm list` shows their names.")


def _remove_download(repo: str, cache_root: Path) -> int:
    snapshot = hub.find_download(repo, None)
    if snapshot:
        _adopt_copies(repo, snapshot, cache_root)
    # huggingface_hub knows which files other repositories share. It does not know unfinished downloads.
    cache = scan_cache_dir(hub.repo_folder(repo).parent)
    own = [each for each in cache.repos if each.repo_type == "model" and each.repo_id == repo]
    unfinished = sum(path.stat().st_size for path in hub.repo_folder(repo).glob("blobs/*.part"))
    deletion = cache.delete_revisions(*(revision.commit_hash for each in own for revision in each.revisions))
    deletion.execute()
    shutil.rmtree(hub.repo_folder(repo), ignore_errors=True)
    return deletion.expected_freed_size + unfinished


def _remove_gguf(repo: str, file: Path, cache_root: Path) -> int:
    if hub.downloaded_ggufs(repo) == [file] and not hub.find_download(repo, None):
        return _remove_download(repo, cache_root)
    nbytes = _gguf_download(repo, file).nbytes
    for part in _parts(file):
        if part.is_symlink():
            (part.parent / part.readlink()).unlink()
        part.unlink()
    return nbytes


def _remove_folder(folder: Path) -> int:
    nbytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    shutil.rmtree(folder)
    return nbytes


def _adopt_copies(repo: str, snapshot: Path, cache_root: Path) -> None:
    """Complete the copies of a download that an earlier version kept without a name or a tokenizer."""
    nameless = [folder for folder in copies.list_copies(cache_root) if not copies.is_copy(folder)]
    for folder in nameless:
        with suppress(OSError, StartupError):
            original = FolderCheckpoint(repo, snapshot)
            bits = copies.bits_of(folder)
            if folder in {copies.copy_folder(cache_root, original, kind, bits) for kind in Kind}:
                copies.complete(folder, original, do_nothing)


def _gguf_download(repo: str, file: Path) -> Entry:
    name = f"{repo}:{gguf_names.tag_of(file.name)}"
    return _entry(name, str(file), _parts(file), "download")


def _parts(file: Path) -> list[Path]:
    return [file.with_name(name) for name in gguf_names.parts_of(file.name)]


def _without_ggufs(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.suffix != ".gguf"]


def _entry(name: str, location: str, paths: Iterable[Path], source: Source) -> Entry:
    statuses = [path.stat() for path in paths if path.is_file()]
    modified = max((status.st_mtime for status in statuses), default=0.0)
    return Entry(name, location, sum(status.st_size for status in statuses), modified, source)


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []


def _is_language_model(repo: str, folder: Path) -> bool:
    """Other programs keep their models of speech, pictures and the like in the same cache."""
    try:
        checkpoint = FolderCheckpoint(repo, folder)
        if checkpoint.kind is not Kind.CHAT:
            return True
    except StartupError:
        return False
    config = checkpoint.config
    writes_text = all(each.endswith(_WRITING_HEADS) for each in config.architectures)
    return writes_text and not config.stated.get("is_encoder_decoder")


def _is_model(path: Path) -> bool:
    try:
        return path.is_dir() and is_whole(path)
    except (OSError, StartupError):
        return False
