"""The models on this machine, and what each takes on disk: lists, finds and updates them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from warmlm import machine
from warmlm.config.variants import list_variants
from warmlm.errors import StartupError
from warmlm.migrations.nameless_copies import adopt_copies
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.checkpoint.files import fingerprint
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.safetensors import folder_fingerprint
from warmlm.models.store import copies, hub, ollama, scan
from warmlm.models.store.derived import Derived, delete_all, list_derived
from warmlm.models.store.matching import UnknownModel, only_meaning, same_but_for_case, with_nearest
from warmlm.models.store.names import OLLAMA_PREFIX, canonical_name, is_path, names_hub, names_ollama, split_name
from warmlm.models.store.needs import Needs, Progress
from warmlm.models.store.sources import fetch, is_in_registry
from warmlm.origin import Origin

# "cache" is a model of which the store has only packed weights or conversations, such as one in the user's own folder.
# "registry" is a model that we pulled from Ollama's registry, and "ollama" is one in Ollama's own store.
Source = Literal["download", "registry", "unfinished", "quantized", "ollama", "variant", "local", "cache"]


@dataclass(frozen=True)
class StoredModel:
    name: str  # for people, and for a request's `model`
    location: str  # what `open_checkpoint` opens it by, with no network: a path, or a name of Ollama's
    source: Source
    files: tuple[Path, ...] = ()  # with those of its other revisions
    revisions: tuple[Path, ...] = ()  # the folder or the GGUF file of each
    origin: Origin | None = None  # of a quantised copy

    @cached_property
    def nbytes(self) -> int:
        return size_of(self.files)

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


@dataclass(frozen=True)
class _Files:
    """Gives a checkpoint's fingerprint without opening it, so that one which can't run has a digest too."""

    path: Path

    def fingerprint(self) -> bytes:
        return folder_fingerprint(self.path) if self.path.is_dir() else b"".join(map(fingerprint, _parts(self.path)))


def list_models(cache_root: Path) -> list[StoredModel]:
    """Return what can be served: the finished downloads, Ollama's models and the quantised copies, by name."""
    in_ollama = ollama.list_models(cache_root).items()
    models = [StoredModel(canonical_name(name), name, "ollama", (file,), (file,)) for name, file in in_ollama]
    adopt_copies(cache_root)
    for repo in hub.cached_repos():
        models += [_download(name, repo, path) for name, path in scan.scan_repo(repo).items()]
    models += [model for model in list_copies(cache_root) if model.origin]
    models += [model for model in list_pulled(cache_root) if model.source == "registry"]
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
    models = all_models(cache_root)
    usage: dict[StoredModel, list[Derived]] = {model: [] for model in models}
    for item in list_derived(cache_root):
        usage.setdefault(users_of(item, models)[0], []).append(item)
    return usage | {StoredModel(str(each.alias), each.model, "variant"): [] for each in list_variants()}


def full_name(typed: str, cache_root: Path) -> str:
    """Return the name of the model on this machine that `typed` is a looser form of, or else `typed` itself."""
    if is_path(typed):
        return typed
    models = list_models(cache_root)
    names = candidates_for(typed, models)
    if "/" in canonical_name(typed):  # a Hub id means one thing whether or not it is here, so only its case may differ
        names = [name for name in names if same_but_for_case(typed, name)]
    meant = only_meaning(typed, names)
    return meant if meant and meant != canonical_name(typed).removeprefix(OLLAMA_PREFIX) else typed


@contextmanager
def suggesting(typed: str, cache_root: Path) -> Iterator[None]:
    """Add the nearest names on this machine to an `UnknownModel` that the block raises."""
    try:
        yield
    except UnknownModel as error:
        names = [model.name for model in list_models(cache_root)] + [str(each.alias) for each in list_variants()]
        raise with_nearest(error, typed, names) from None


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
        raise StartupError(f"{name} is a path; give a Hub id such as owner/name, or a name in Ollama's library.")
    cache_root = cache_root or machine.cache_folder()
    adopt_copies(cache_root)
    needs = Needs(memory_limit, quantize, device)
    if name.islower() and is_in_registry(name, cache_root) and not revision:
        # The registry's model of exactly this name comes before a download that the name is short for.
        try:
            return _pull(name, revision, needs, cache_root, progress)
        except UnknownModel as error:
            if not error.is_certain or full_name(name, cache_root) == name:
                with suggesting(name, cache_root):
                    raise
    meant = full_name(name, cache_root)
    if copies.find_copies(cache_root, meant):
        raise StartupError(
            f"{meant} is a copy that --quantize made here; pull {split_name(meant)[0]} for its original."
        )
    with suggesting(name, cache_root):
        return _pull(meant, revision, needs, cache_root, progress)


def _pull(name: str, revision: str | None, needs: Needs, cache_root: Path, progress: Progress | None) -> StoredModel:
    repo_name, _ = split_name(name)
    repo = hub.cached_repo(repo_name)
    old_folder = repo.snapshot(revision)
    old_ggufs = repo.find_ggufs(revision)
    old_digests = {digest for model in list_pulled(cache_root) for digest in model.digests}
    path = fetch(name, revision, needs, cache_root, progress)
    if isinstance(path, str):
        with suppress(OSError):  # the pull has succeeded, and `warmlm list` counts what is left
            _remove_derived(old_digests, cache_root)
        return _ollamas_model(path, cache_root)
    if path.is_dir():
        _remove_replaced(repo, old_folder, path, cache_root)
        return _download(repo_name, repo, path)
    file_name = str(path.relative_to(repo.snapshot_of(path)))
    _remove_replaced(repo, old_ggufs.get(file_name), path, cache_root)
    return _download(f"{repo_name}:{gguf_names.own_tag(file_name, repo.find_ggufs(revision))}", repo, path)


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
        _remove_derived({digest}, cache_root)


def _remove_derived(digests: set[str], cache_root: Path) -> None:
    """Remove what was made from these checkpoints, if no model has them any more."""
    models = all_models(cache_root)
    made_from_them = [item for item in list_derived(cache_root) if item.origin and item.origin.checkpoint in digests]
    delete_all([item for item in made_from_them if not _users_by_origin(item, models)])


def candidates_for(typed: str, models: list[StoredModel]) -> list[str]:
    """Return the names that `typed` may be a looser form of.

    A name with a host stays with that host. A name of Ollama's has no shorter form, since llama3.2 is the library's.
    """
    names = []
    for model in models:
        is_same = same_but_for_case(typed, model.name)
        if model.source in ("ollama", "registry") or model.location.startswith(OLLAMA_PREFIX):
            is_candidate = is_same and not (names_hub(typed) and model.source == "registry")
        else:
            is_candidate = not names_ollama(typed)
        if is_candidate:
            names.append(model.name)
    return names


def list_pulled(cache_root: Path) -> list[StoredModel]:
    """Return what we have pulled from Ollama's registry. A name has its host only if it is also a Hub id here."""
    store = ollama.OwnStore(cache_root)
    models = []
    for place in store.places():
        short_name = place.name.removeprefix(OLLAMA_PREFIX)
        name = place.name if hub.has_repo(split_name(short_name)[0]) else short_name
        weights = ollama.weights_of(store.manifest(place))
        source: Source = "registry" if weights else "unfinished"
        models.append(StoredModel(name, place.name, source, tuple(store.files(place)), (weights,) if weights else ()))
    return models


def _ollamas_model(name: str, cache_root: Path) -> StoredModel:
    """Return a model that has just been pulled. Ollama's own store has it, if that was up to date."""
    for model in list_models(cache_root):
        if model.source in ("registry", "ollama") and ollama.place_of(model.location) == ollama.place_of(name):
            return model
    raise StartupError(f"{name} was removed while it was pulled.")


def all_models(cache_root: Path) -> list[StoredModel]:
    """Return those of `list_models`, and those that can't be served by their names alone."""
    models = list_models(cache_root) + [model for model in list_copies(cache_root) if not model.origin]
    models += [model for model in list_pulled(cache_root) if model.source == "unfinished"]
    listed = {model.name for model in models if model.source == "download"}
    for repo in hub.cached_repos():
        if repo.name in listed:
            continue
        weights = [snapshot for snapshot in repo.snapshots() if any(snapshot.glob(hub.WEIGHT_FILES))]
        if any(scan.is_language_model(repo.name, snapshot) for snapshot in weights):  # those of --revision
            models.append(_download(repo.name, repo, repo.folder))
        elif parts := repo.unfinished_blobs():
            models.append(StoredModel(repo.name, str(repo.folder), "unfinished", tuple(parts)))
    return models


def users_of(item: Derived, models: list[StoredModel]) -> list[StoredModel]:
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
    if item.is_prepared:  # a copy that stands in for its original has the original's digest
        digest = item.origin.checkpoint
        stand_ins = [model for model in models if model.origin and model.origin.checkpoint == digest]
        return [model for model in models if digest in model.digests] + stand_ins
    weights = _weights_of(item.origin)
    copies_used = [model for model in models if model.origin and _weights_of(model.origin) == weights]
    return copies_used or [model for model in models if item.origin.checkpoint in model.digests]


def _weights_of(origin: Origin) -> tuple[str, int | None, bool]:
    return origin.checkpoint, origin.quantize, origin.calibrated


def _download(name: str, repo: hub.Repo, path: Path) -> StoredModel:
    if path.is_dir():
        revisions = repo.snapshots()
        files = [file for file in hub.files_in(repo.folder / "snapshots") if file.suffix != ".gguf"]
        files += repo.unfinished_blobs()
    else:
        own_path = path.relative_to(repo.snapshot_of(path))
        revisions = [snapshot / own_path for snapshot in repo.snapshots() if (snapshot / own_path).exists()]
        files = [part for revision in revisions for part in _parts(revision)]
    return StoredModel(name, str(path), "download", tuple(sorted(files)), tuple(revisions))


def _parts(file: Path) -> list[Path]:
    return [file.with_name(name) for name in gguf_names.parts_of(file.name)]


def size_of(files: Iterable[Path]) -> int:
    return sum(status.st_size for status in _statuses(files))


def _statuses(files: Iterable[Path]) -> list[os.stat_result]:
    """Return the status of each file that is there, once however many links lead to it."""
    statuses = {}
    for file in files:
        with suppress(OSError):
            if file.is_file():
                statuses[file.resolve()] = file.stat()
    return list(statuses.values())
