"""The models on this machine, and what each takes on disk: lists, downloads and removes them."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from warmlm import machine
from warmlm.errors import StartupError, one_line
from warmlm.migrations.nameless_copies import adopt_copies
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.checkpoint.files import fingerprint
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.safetensors import folder_fingerprint
from warmlm.models.store import copies, hub, ollama, scan
from warmlm.models.store.blobs import Progress, unfinished_blobs
from warmlm.models.store.derived import Derived, delete_all, list_derived
from warmlm.models.store.download import Needs, download_model
from warmlm.models.store.names import canonical_name, is_path, split_name
from warmlm.origin import Origin

# "cache" is a model of which the store has only packed weights or conversations, such as one in the user's own folder.
Source = Literal["download", "unfinished", "quantized", "ollama", "local", "cache"]


@dataclass(frozen=True)
class StoredModel:
    name: str  # for people, and for a request's `model`
    location: str  # what `open_checkpoint` opens it by, with no network: a path, or a name in Ollama's store
    source: Source
    files: tuple[Path, ...] = ()  # with those of its other revisions
    revisions: tuple[Path, ...] = ()  # the folder or the GGUF file of each
    origin: Origin | None = None  # of a quantised copy

    @cached_property
    def nbytes(self) -> int:
        return _size(self.files)

    @cached_property
    def modified(self) -> float:
        return max((status.st_mtime for status in _statuses(self.files)), default=0.0)

    @cached_property
    def digests(self) -> set[str]:
        """The `Origin.checkpoint` of what is derived from any of its revisions."""
        found = set()
        for path in self.revisions:
            with suppress(OSError):  # another process may be removing it
                found.add(files_digest([_Files(path)]))
        return found


_Removed = tuple[list[StoredModel], int]  # the models that went, and the bytes that were freed


@dataclass(frozen=True)
class _Files:
    """Gives a checkpoint's fingerprint without opening it, so that one which can't run has a digest too."""

    path: Path

    def fingerprint(self) -> bytes:
        return folder_fingerprint(self.path) if self.path.is_dir() else b"".join(map(fingerprint, _parts(self.path)))


def list_models(cache_root: Path) -> list[StoredModel]:
    """Return what can be served: the finished downloads, Ollama's models and the quantised copies, by name."""
    in_ollama = ollama.list_models().items()
    models = [StoredModel(canonical_name(name), name, "ollama", (file,), (file,)) for name, file in in_ollama]
    adopt_copies(cache_root)
    for repo in hub.cached_repos():
        models += [_download(name, repo, path) for name, path in scan.scan_repo(repo).items()]
    models += [model for model in list_copies(cache_root) if model.origin]
    by_name = {model.name: model for model in models}
    return [by_name[name] for name in sorted(by_name)]


def list_copies(cache_root: Path) -> list[StoredModel]:
    return [
        StoredModel(name, str(copy.folder), "quantized", tuple(hub.files_in(copy.folder)), (copy.folder,), copy.origin)
        for name, copy in copies.name_copies(cache_root).items()
    ]


def list_folder(models_dir: Path) -> list[StoredModel]:
    """Return the models in a folder, each under a name that no other has."""
    if not models_dir.is_dir():
        raise StartupError(f"there is no folder {models_dir}.")
    found = scan.scan_folder(models_dir.absolute())
    return [
        StoredModel(name, str(path), "local", tuple(path.glob("*") if path.is_dir() else _parts(path)))
        for name, path in sorted(found.items())
    ]


def disk_usage(cache_root: Path) -> dict[StoredModel, list[Derived]]:
    """Return every model that takes room, with its packed weights and conversations. Each of those is given once."""
    models = _all_models(cache_root)
    usage: dict[StoredModel, list[Derived]] = {model: [] for model in models}
    for item in list_derived(cache_root):
        usage.setdefault(_users(item, models)[0], []).append(item)
    return usage


def pull(
    name: str,
    *,
    revision: str | None = None,
    memory_limit: int | None = None,
    quantize: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
    cache_root: Path | None = None,
) -> StoredModel:
    """Download a model, or bring a download up to date. An exception that `progress` raises cancels it."""
    if is_path(name):
        raise StartupError(f"{name} is a path; give a Hub id such as owner/name.")
    cache_root = cache_root or machine.cache_folder()
    adopt_copies(cache_root)
    repo_name, _ = split_name(name)
    repo = hub.cached_repo(repo_name)
    old_folder = repo.snapshot(revision)
    old_ggufs = repo.find_ggufs(revision)
    path = download_model(name, revision, Needs(memory_limit, quantize, device), progress)
    if path.is_dir():
        _remove_replaced(repo, old_folder, path, cache_root)
        return _download(repo_name, repo, path)
    file_name = str(path.relative_to(repo.snapshot_of(path)))
    _remove_replaced(repo, old_ggufs.get(file_name), path, cache_root)
    return _download(f"{repo_name}:{gguf_names.own_tag(file_name, repo.find_ggufs(revision))}", repo, path)


def remove(name: str, cache_root: Path) -> int:
    """Remove a model, with the packed weights and conversations that no other uses. Return the bytes freed."""
    try:
        return _remove(canonical_name(name), cache_root)
    except OSError as error:
        raise StartupError(f"can't remove {name}: {one_line(error)}.") from None


def _remove(name: str, cache_root: Path) -> int:
    models = _all_models(cache_root)
    users = {item: _users(item, models) for item in list_derived(cache_root)}
    deleted = _remove_copy(name, models, cache_root) or _remove_download(name, models)
    removed, nbytes = deleted or ([StoredModel(name, "", "cache")], 0)
    unused = {item for item, own in users.items() if set(own) <= set(removed)}
    if not (deleted or unused):
        if ollama.find_model(name):
            raise StartupError(f"{name} is in Ollama's store, which warmlm only reads; use `ollama rm`.")
        raise StartupError(f"there is no download or quantised copy named {name}; `warmlm list` shows their names.")
    unusable = {item for item in users if item.is_packed and not item.origin}
    return nbytes + delete_all(unused | unusable)


def _remove_copy(name: str, models: list[StoredModel], cache_root: Path) -> _Removed | None:
    found = copies.find_copies(cache_root, name)
    if not found:
        return None
    folder = found[-1].folder
    nbytes = _size(hub.files_in(folder))
    shutil.rmtree(folder)
    return [model for model in models if model.location == str(folder)], nbytes


def _remove_download(name: str, models: list[StoredModel]) -> _Removed | None:
    """Delete one model of a repository. A name with no tag means all of it, unless it is listed beside others."""
    repo_name, tag = split_name(name)
    repo = hub.cached_repo(repo_name)
    in_repo = [model for model in models if Path(model.location).is_relative_to(repo.folder)]
    file = repo.find_gguf(tag) if tag else None
    chosen = [model for model in in_repo if model.name == name or model.location == str(file)]
    if repo_name not in [each.name for each in hub.cached_repos()] or (tag and not chosen):
        return None
    contents = hub.files_in(repo.folder / "blobs") + hub.files_in(repo.folder / "snapshots")
    before = _size(contents)
    if tag or (chosen and chosen != in_repo):
        repo.delete_files(chosen[0].files)
    else:
        repo.delete()
    return chosen or in_repo, before - _size(contents)


def _remove_replaced(repo: hub.Repo, old: Path | None, new: Path, cache_root: Path) -> None:
    """Remove the revision that a pull has replaced, unless another ref or another program needs it."""
    if not old or old == new:
        return
    with suppress(OSError):  # the pull has succeeded, and `warmlm list` counts what is left
        files = hub.files_in(old) if old.is_dir() else _parts(old)
        names = [str(file.relative_to(old)) for file in files if old.is_dir() and file.suffix != ".gguf"]
        if repo.has_ref_to(repo.snapshot_of(old)) or hub.model_files(names) != names:
            return
        digest = files_digest([_Files(old)])
        repo.delete_files([old / name for name in names] if old.is_dir() else files)
        models = _all_models(cache_root)
        made_from_it = [item for item in list_derived(cache_root) if item.origin and item.origin.checkpoint == digest]
        delete_all([item for item in made_from_it if not _users_by_origin(item, models)])


def _all_models(cache_root: Path) -> list[StoredModel]:
    """Return those of `list_models`, and those that can't be served by their names alone."""
    models = list_models(cache_root) + [model for model in list_copies(cache_root) if not model.origin]
    listed = {model.name for model in models if model.source == "download"}
    for repo in hub.cached_repos():
        if repo.name in listed:
            continue
        weights = [snapshot for snapshot in repo.snapshots() if any(snapshot.glob(hub.WEIGHT_FILES))]
        if any(scan.is_language_model(repo.name, snapshot) for snapshot in weights):  # those of --revision
            models.append(_download(repo.name, repo, repo.folder))
        elif parts := unfinished_blobs(repo.folder / "blobs"):
            models.append(StoredModel(repo.name, str(repo.folder), "unfinished", tuple(parts)))
    return models


def _users(item: Derived, models: list[StoredModel]) -> list[StoredModel]:
    """Return the models that packed weights or conversations belong to."""
    name = canonical_name(item.name)
    users = _users_by_origin(item, models) or [model for model in models if model.name == name]
    if not item.origin and "/" in name:  # any copy of that repository may have stored them
        users += [model for model in models if model.origin and model.origin.name == name]
    return users or [StoredModel(name, "", "cache")]


def _users_by_origin(item: Derived, models: list[StoredModel]) -> list[StoredModel]:
    """What was made with --quantize belongs to the copy, which goes on using it once the original is removed."""
    if not item.origin:
        return []
    weights = _weights_of(item.origin)
    copies_used = [model for model in models if model.origin and _weights_of(model.origin) == weights]
    return copies_used or [model for model in models if item.origin.checkpoint in model.digests]


def _weights_of(origin: Origin) -> tuple[str, int | None, bool]:
    return origin.checkpoint, origin.quantize, origin.calibrated


def _download(name: str, repo: hub.Repo, path: Path) -> StoredModel:
    if path.is_dir():
        revisions = repo.snapshots()
        files = [file for file in hub.files_in(repo.folder / "snapshots") if file.suffix != ".gguf"]
        files += unfinished_blobs(repo.folder / "blobs")
    else:
        own_path = path.relative_to(repo.snapshot_of(path))
        revisions = [snapshot / own_path for snapshot in repo.snapshots() if (snapshot / own_path).exists()]
        files = [part for revision in revisions for part in _parts(revision)]
    return StoredModel(name, str(path), "download", tuple(sorted(files)), tuple(revisions))


def _parts(file: Path) -> list[Path]:
    return [file.with_name(name) for name in gguf_names.parts_of(file.name)]


def _size(files: Iterable[Path]) -> int:
    return sum(status.st_size for status in _statuses(files))


def _statuses(files: Iterable[Path]) -> list[os.stat_result]:
    """Return the status of each file that is there, once however many links lead to it."""
    statuses = {}
    for file in files:
        with suppress(OSError):
            if file.is_file():
                statuses[file.resolve()] = file.stat()
    return list(statuses.values())
