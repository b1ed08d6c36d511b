"""Removes a download, a quantised copy or a variant. It never touches Ollama's own store."""

import shutil
from collections.abc import Callable
from pathlib import Path

from warmlm.config.variants import list_variants, remove_variant
from warmlm.errors import StartupError, one_line
from warmlm.models.store import copies, hub, ollama
from warmlm.models.store.derived import Derived, delete_all, list_derived
from warmlm.models.store.inventory import (
    StoredModel,
    all_models,
    candidates_for,
    disk_usage,
    list_pulled,
    size_of,
    users_of,
)
from warmlm.models.store.matching import UnknownModel, meanings, only_meaning, with_nearest
from warmlm.models.store.names import canonical_name, names_ollama, split_name

_Removed = tuple[list[StoredModel], int]  # the models that went, and the bytes that were freed
_Release = Callable[[list[StoredModel]], None]  # gets the models that are about to go, and may refuse


def name_to_remove(typed: str, cache_root: Path, *, listed_only: bool = False) -> str:
    """Return the name that `typed` clearly stands for. Without `listed_only`, it may be a repository of any kind."""
    name = canonical_name(typed)
    is_stored = hub.has_repo(split_name(name)[0]) and not names_ollama(typed)
    if not listed_only and (is_stored or copies.find_copies(cache_root, name)):
        return name
    models = list(disk_usage(cache_root))
    # A copy may be all that is left of a model, so the model's own name never stands for it.
    meant = only_meaning(
        typed, candidates_for(typed, [each for each in models if each.source != "quantized" or ":" in name])
    )
    if not meant:
        raise with_nearest(_not_stored(name), name, [model.name for model in models])
    return meant


def remove(name: str, cache_root: Path, withdraw: Callable[[str, str], None] = lambda name, location: None) -> int:
    """Remove a variant, or a model with the packed weights and conversations that no other uses.

    Return the bytes freed. `withdraw` gets the name and the location of each model before its files go.
    """
    name = canonical_name(name)
    try:
        if any(variant.alias == name for variant in list_variants()) and remove_variant(name):
            withdraw(name, name)
            return 0
        return _remove(name, cache_root, withdraw)
    except OSError as error:
        raise StartupError(f"can't remove {name}: {one_line(error)}.") from None


def remove_packed(name: str, cache_root: Path) -> int:
    """Remove only a model's packed weights and prepared files. Return the bytes freed."""
    found = [items for model, items in disk_usage(cache_root).items() if model.name == canonical_name(name)]
    if not found:
        raise _not_stored(name)
    try:
        return delete_all([item for items in found for item in items if item.is_packed])
    except OSError as error:
        raise StartupError(f"can't remove the packed weights of {name}: {one_line(error)}.") from None


def _remove(name: str, cache_root: Path, withdraw: Callable[[str, str], None]) -> int:
    models = all_models(cache_root)
    users: dict[Derived, list[StoredModel]] = {}

    def note_users() -> None:
        users.update({item: users_of(item, models) for item in list_derived(cache_root)})

    def release(going: list[StoredModel]) -> None:
        _refuse_removing_bases(going, models)
        for model in going:
            withdraw(model.name, model.location)
        note_users()  # after the unload has written its last conversations, and while the model's files are there

    deleted = (
        _remove_copy(name, models, cache_root, release)
        or _remove_pulled(name, cache_root, release)
        or _remove_download(name, models, release)
    )
    if not deleted:
        note_users()
    removed, nbytes = deleted or ([StoredModel(name, "", "cache")], 0)
    unused = {item for item, own in users.items() if set(own) <= set(removed)}
    if not (deleted or unused):
        if ollama.find_manifest(name, cache_root):
            raise StartupError(f"{name} is in Ollama's store, which warmlm only reads; use `ollama rm`.")
        raise _not_stored(name)
    unusable = {item for item in users if item.is_packed and not item.origin}
    return nbytes + delete_all(unused | unusable)


def _not_stored(name: str) -> UnknownModel:
    return UnknownModel(f"there is no download or quantised copy named {name[:200]}; `warmlm list` shows their names.")


def _refuse_removing_bases(going: list[StoredModel], models: list[StoredModel]) -> None:
    """A variant names its weights as the user did, which may be in any form that finds them."""
    names = [model.name for model in models]
    variants = list_variants()
    for model in going:
        users = [each for each in variants if each.model == model.location or model.name in meanings(each.model, names)]
        if users:
            listed = ", ".join(str(each.alias) for each in users)
            raise StartupError(f"{model.name} holds the weights of {listed}; remove those first.")


def _remove_pulled(name: str, cache_root: Path, release: _Release) -> _Removed | None:
    chosen = [model for model in list_pulled(cache_root) if name in (model.name, model.location)]
    place = ollama.place_of(name)
    if not (chosen and place):
        return None
    release(chosen)
    before = size_of(chosen[0].files)
    ollama.OwnStore(cache_root).remove(place)
    return chosen, before - size_of(chosen[0].files)


def _remove_copy(name: str, models: list[StoredModel], cache_root: Path, release: _Release) -> _Removed | None:
    found = copies.find_copies(cache_root, name)
    if not found:
        return None
    folder = found[-1].folder
    chosen = [model for model in models if model.location == str(folder)]
    release(chosen)
    nbytes = size_of(hub.files_in(folder))
    shutil.rmtree(folder)
    return chosen, nbytes


def _remove_download(name: str, models: list[StoredModel], release: _Release) -> _Removed | None:
    """Delete one model of a repository. A name with no tag means all of it, unless it is listed beside others."""
    repo_name, tag = split_name(name)
    repo = hub.cached_repo(repo_name)
    in_repo = [model for model in models if Path(model.location).is_relative_to(repo.folder)]
    file = repo.find_gguf(tag) if tag else None
    chosen = [model for model in in_repo if model.name == name or model.location == str(file)]
    if not hub.has_repo(repo_name) or (tag and not chosen):
        return None
    release(chosen or in_repo)
    contents = hub.files_in(repo.folder / "blobs") + hub.files_in(repo.folder / "snapshots")
    before = size_of(contents)
    if tag or (chosen and chosen != in_repo):
        repo.delete_files(chosen[0].files)
    else:
        repo.delete()
    return chosen or in_repo, before - size_of(contents)
