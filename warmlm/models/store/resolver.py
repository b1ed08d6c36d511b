"""Turns the name of a model into a checkpoint. Importing this module is cheap.

A name is tried as a path, as a kept copy (owner/name:4bit), as a download (owner/name, or owner/name:Q4_K_M), as a
model in Ollama's store, and only then on the Hub.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.modelfile import Modelfile
from warmlm.models.checkpoint.safetensors import FolderCheckpoint, check_whole, is_whole
from warmlm.models.store import copies, hub, ollama
from warmlm.settings import Settings

_COPY_NAME = re.compile(r"(.+):(\d)bit")


def open_model(settings: Settings, *, download: bool = True) -> Checkpoint:
    """Open the model that the settings name. With --quantize, its kept copy stands in for a removed original."""
    return open_checkpoint(
        settings.model,
        revision=settings.revision,
        overrides=settings.model_config,
        weights=not settings.sock,
        download=download,
        cache_root=settings.cache_root,
        limits=hub.Limits(None if settings.workers else settings.memory_limit, settings.quantize, settings.device),
    )


def open_checkpoint(
    name: str,
    *,
    revision: str | None = None,
    overrides: Mapping[str, object] | None = None,
    weights: bool = True,
    download: bool = True,
    cache_root: Path | None = None,
    limits: hub.Limits | None = None,
) -> Checkpoint:
    """Open a model by name, and download it if need be. Without `weights`, only its tokenizer has to be there."""
    cache_root = cache_root or machine.cache_folder()
    limits = limits or hub.Limits()
    if is_path(name):
        if revision:
            raise StartupError(f"--revision is for a Hub id, and {name} is a path.")
        path = machine.user_path(name)
        return _open_path(hub.repo_of(path) or name, path, overrides, weights)
    if _COPY_NAME.fullmatch(name):
        return _open_copy(name, cache_root, overrides)

    downloaded = _open_download(name, revision, overrides, weights)
    if downloaded:
        return downloaded
    if not revision:
        copy = copies.find_copy(cache_root, f"{name}:{limits.quantize}bit") if limits.quantize else None
        if copy:
            return copies.QuantizedCopy(name, copy, overrides, as_original=True)
        in_store = ollama.find_model(name)
        if in_store:
            return _open_gguf(name, in_store.weights, overrides, in_store.modelfile)
    if ":" in name and "/" not in name:
        raise StartupError(f"{name} is not among Ollama's models on this machine; pull it there, or give a Hub id.")
    if not download:
        raise StartupError(f"{name} is no longer on this machine; pull it again.")
    return _open_path(name, hub.download(name, revision, limits, weights=weights), overrides, weights)


def is_path(name: str) -> bool:
    """Return whether a name stands for something on this machine's disk, even if nothing is there."""
    repo = hub.split_name(name)[0]
    looks_like_one = repo.startswith(("/", ".", "~")) or repo.count("/") > 1 or repo.endswith(".gguf")
    return looks_like_one or os.path.exists(machine.user_path(name))


def _open_download(
    name: str, revision: str | None, overrides: Mapping[str, object] | None, weights: bool
) -> Checkpoint | None:
    repo, tag = hub.split_name(name)
    folder = None if tag else hub.find_download(repo, revision, weights=weights)
    if folder:
        checkpoint = FolderCheckpoint(name, folder, overrides)
        if checkpoint.kind is Kind.CHAT:
            hub.fetch_missing_template(repo, folder)
        return FolderCheckpoint(name, folder, overrides)
    if not tag and "gguf" not in repo.lower():
        return None
    try:
        file = gguf_names.choose(repo, map(str, hub.downloaded_ggufs(repo, revision)), tag)
    except StartupError:  # the Hub may have the file that this machine lacks
        return None
    return _open_gguf(name, Path(file), overrides)


def _open_path(name: str, path: Path, overrides: Mapping[str, object] | None, weights: bool) -> Checkpoint:
    if os.path.isfile(path):
        if path.suffix in (".safetensors", ".json"):
            raise StartupError(f"{name} is one file of a model; give the folder that it is in.")
        return _open_gguf(name, path, overrides)
    if not os.path.isdir(path):
        missing = "GGUF file" if name.endswith(".gguf") else "folder"
        raise StartupError(f"there is no {missing} {name}; give a model's path, or a Hub id such as owner/name.")
    if is_whole(path):
        return (copies.QuantizedCopy if copies.is_copy(path) else FolderCheckpoint)(name, path, overrides)
    files = [file for file in gguf_names.models_among(os.listdir(path)) if not gguf_names.is_helper(path / file)]
    if len(files) > 1:
        raise StartupError(f"{name} has several GGUF models; give the path of one, such as {path / files[0]}.")
    if files:
        return _open_gguf(name, path / files[0], overrides)
    if weights:
        check_whole(name, path)  # says what is wrong
    return FolderCheckpoint(name, path, overrides)


def _open_gguf(
    name: str, path: Path, overrides: Mapping[str, object] | None, modelfile: Modelfile | None = None
) -> Checkpoint:
    from warmlm.models.checkpoint.gguf.checkpoint import GGUFCheckpoint  # the gguf package is slow to import

    return GGUFCheckpoint(name, path, overrides, modelfile)


def _open_copy(name: str, cache_root: Path, overrides: Mapping[str, object] | None) -> Checkpoint:
    folder = copies.find_copy(cache_root, name)
    if not folder:
        original, _, bits = name.removesuffix("bit").rpartition(":")
        raise StartupError(f"there is no quantised copy {name}; `warmlm serve {original} --quantize {bits}` makes it.")
    return copies.QuantizedCopy(name, folder, overrides)
