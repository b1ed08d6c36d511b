"""Turns the name of a model into a checkpoint, for every command and dialect.

A name is tried as a path, as a kept copy (owner/name:4bit), as a download (owner/name, or owner/name:Q4_K_M), as a
model of Ollama's, as a looser form of a name on this machine, and only then on the network. What is on this machine
opens with no network, so a model never changes unasked.
"""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.gguf import names as gguf_names
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.modelfile import Modelfile
from warmlm.models.checkpoint.safetensors import FolderCheckpoint, check_whole, is_whole
from warmlm.models.checkpoint.stamp import Stamp
from warmlm.models.store import copies, hub, inventory, ollama
from warmlm.models.store.matching import UnknownModel
from warmlm.models.store.names import canonical_name, is_path, names_ollama, split_name
from warmlm.models.store.needs import Needs
from warmlm.models.store.sources import fetch
from warmlm.settings import Settings

_COPY_NAME = re.compile(r"(.+):(\d)bit(-[0-9a-f]{8})?")


def open_model(settings: Settings, *, download: bool = True) -> Checkpoint:
    """Open the model that the settings name. With --quantize, its kept copy stands in for a removed original."""
    memory_limit = None if settings.workers else settings.memory_limit
    needs = Needs(memory_limit, settings.quantize, settings.device, settings.model_config, weights=not settings.sock)
    lookup = _Lookup(settings.model, settings.revision, needs, settings.cache_root, settings.quantize_effort)
    return lookup.open(download=download, needs_template=not (settings.chat_template or settings.tokenizer))


def open_checkpoint(
    name: str,
    *,
    revision: str | None = None,
    overrides: Mapping[str, object] | None = None,
    weights: bool = True,
    download: bool = True,
    cache_root: Path | None = None,
) -> Checkpoint:
    """Open a model by name, and download it if need be. Without `weights`, only its tokenizer has to be there."""
    needs = Needs(overrides=overrides or {}, weights=weights)
    lookup = _Lookup(name, revision, needs, cache_root or machine.cache_folder(), effort=None)
    return lookup.open(download=download, needs_template=not weights)


class _Lookup:
    def __init__(self, name: str, revision: str | None, needs: Needs, cache_root: Path, effort: str | None) -> None:
        self._typed = name
        self._is_path = is_path(name)
        self._name = name if self._is_path else canonical_name(name)
        self._revision = revision
        self._needs = needs
        self._cache_root = cache_root
        self._effort = effort

    def open(self, *, download: bool, needs_template: bool) -> Checkpoint:
        name = self._name
        checkpoint = self._open_stored()
        if not checkpoint:
            return self._open_other(download=download, needs_template=needs_template)
        if not (needs_template and _may_lack_template(checkpoint)):
            return checkpoint
        advice = f"`warmlm pull {checkpoint.name}` fetches it, or give --chat-template"
        problem = f"another program may have left the chat template out of {checkpoint.name}; {advice}."
        if self._is_path or not download:
            raise StartupError(problem)
        from warmlm.models.store.download import download_model  # huggingface_hub is slow to import

        try:
            download_model(name, checkpoint.path.name, self._needs)  # a snapshot is named for its commit
        except StartupError as error:
            raise StartupError(f"{problem} ({error})") from None
        return self.open(download=False, needs_template=True)

    def _open_other(self, *, download: bool, needs_template: bool) -> Checkpoint:
        """No model on this machine has exactly this name. Open the one that it is short for, or else download it."""
        name = self._name
        root = self._cache_root
        meant = inventory.full_name(self._typed, root)
        if canonical_name(meant) == name:
            with inventory.suggesting(name, root):
                if (copy := _COPY_NAME.fullmatch(name)) and not names_ollama(self._typed):
                    advice = f"`warmlm serve {copy[1]} --quantize {copy[2]}` makes it"
                    raise UnknownModel(f"there is no quantised copy {name}; {advice}.")
                if not download:
                    raise UnknownModel(f"{name} is not on this machine; pull it.")
                fetched = fetch(self._typed, self._revision, self._needs, root)
            if isinstance(fetched, Path):
                return self._open_stored() or self._open_path(name, fetched)
            meant, download = fetched, False
        lookup = _Lookup(meant, self._revision, self._needs, root, self._effort)
        return lookup.open(download=download, needs_template=needs_template)

    def _open_stored(self) -> Checkpoint | None:
        """Open what the name means on this machine. Its stamp also watches the file that gives it that meaning."""
        name = self._name
        if self._is_path:
            if self._revision:
                raise StartupError(f"--revision is for a Hub id, and {name} is a path.")
            path = machine.user_path(name)
            return self._open_path(hub.repo_of(path) or name, path)
        if _COPY_NAME.fullmatch(name) and (found := copies.find_copies(self._cache_root, name)):
            return copies.QuantizedCopy(name, found[-1].folder, self._needs.overrides)
        repo = hub.cached_repo(split_name(name)[0])
        pointers = [repo.ref(self._revision), *ollama.manifests_for(self._typed, self._cache_root)]
        with Stamp(name, *pointers).verified():
            checkpoint = self._open_download(repo) or (None if self._revision else self._open_substitute())
            if checkpoint:
                checkpoint.stamp.watch(*pointers)
        return checkpoint

    def _open_download(self, repo: hub.Repo) -> Checkpoint | None:
        if names_ollama(self._typed):
            return None
        _, tag = split_name(self._name)
        folder = None if tag else repo.find_folder(self._revision, weights=self._needs.weights)
        if folder:
            return FolderCheckpoint(self._name, folder, self._needs.overrides)
        file = repo.find_gguf(tag, self._revision)
        if file and (tag or _has_only_ggufs(repo, file)):
            return self._open_gguf(self._name, file)
        return None

    def _open_substitute(self) -> Checkpoint | None:
        """Open the copy that stands in for a removed download, or else Ollama's model of this name."""
        bits = self._needs.quantize
        copy = copies.find_stand_in(self._cache_root, self._name, bits, self._effort) if bits else None
        if copy:
            return copies.QuantizedCopy(self._name, copy.folder, self._needs.overrides, as_original=True)
        in_store = ollama.find_model(self._typed, self._cache_root)
        return self._open_gguf(self._name, in_store.weights, in_store.modelfile) if in_store else None

    def _open_path(self, name: str, path: Path) -> Checkpoint:
        if os.path.isfile(path):
            if path.suffix in (".safetensors", ".json"):
                raise StartupError(f"{name} is one file of a model; give the folder that it is in.")
            return self._open_gguf(name, path)
        if not os.path.isdir(path):
            missing = "GGUF file" if name.endswith(".gguf") else "folder"
            raise StartupError(f"there is no {missing} {name}; give a model's path, or a Hub id such as owner/name.")
        if is_whole(path):
            return (copies.QuantizedCopy if copies.is_copy(path) else FolderCheckpoint)(
                name, path, self._needs.overrides
            )
        files = [file for file in gguf_names.models_among(os.listdir(path)) if not gguf_names.is_helper(path / file)]
        if len(files) > 1:
            raise StartupError(f"{name} has several GGUF models; give the path of one, such as {path / files[0]}.")
        if files:
            return self._open_gguf(name, path / files[0])
        if self._needs.weights:
            check_whole(name, path)  # says what is wrong
        return FolderCheckpoint(name, path, self._needs.overrides)

    def _open_gguf(self, name: str, path: Path, modelfile: Modelfile | None = None) -> Checkpoint:
        from warmlm.models.checkpoint.gguf.checkpoint import GGUFCheckpoint  # the gguf package is slow to import

        return GGUFCheckpoint(name, path, self._needs.overrides, modelfile)


def _has_only_ggufs(repo: hub.Repo, file: Path) -> bool:
    """A name without a tag means the repository's safetensors, if the Hub has any."""
    published = repo.published_files(repo.snapshot_of(file))
    if published is None:
        return "gguf" in repo.name.lower()
    return not any(fnmatch(name, hub.WEIGHT_FILES) for name in published)


def _may_lack_template(checkpoint: Checkpoint) -> bool:
    is_snapshot = checkpoint.format == "safetensors" and hub.repo_of(checkpoint.path)
    if not is_snapshot or checkpoint.kind is not Kind.CHAT:
        return False
    return hub.Repo(checkpoint.path.parents[1]).may_lack_template(checkpoint.path)
