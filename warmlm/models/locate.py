"""Turns the name of a model into a checkpoint. Importing this module is cheap.

A name is a path, a kept copy such as owner/name:4bit, or a Hub id, and is tried in that order.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.models import copies, hub
from warmlm.models.checkpoint import Checkpoint
from warmlm.models.folder import FolderCheckpoint, is_whole
from warmlm.models.kinds import Kind
from warmlm.settings import Settings

_COPY_NAME = re.compile(r"(.+):(\d)bit")
_GGUF = "{} is GGUF, which warmlm does not read; give it the model's safetensors version, with --quantize 4."


def open_model(settings: Settings) -> Checkpoint:
    """Open the model that the settings name. With --quantize, its kept copy stands in for a removed original."""
    return open_checkpoint(
        settings.model,
        revision=settings.revision,
        overrides=settings.model_config,
        weights=not settings.sock,
        cache_root=settings.cache_root,
        limits=hub.Limits(None if settings.workers else settings.memory_limit, settings.quantize),
    )


def open_checkpoint(
    name: str,
    *,
    revision: str | None = None,
    overrides: Mapping[str, object] | None = None,
    weights: bool = True,
    cache_root: Path | None = None,
    limits: hub.Limits | None = None,
) -> Checkpoint:
    """Open a model by name, and download it if need be. Without `weights`, only its tokenizer has to be there."""
    cache_root = cache_root or machine.cache_folder()
    limits = limits or hub.Limits()
    if is_path(name):
        if revision:
            raise StartupError(f"--revision is for a Hub id, and {name} is a path.")
        return _open_path(name, machine.user_path(name), overrides, weights)
    if _COPY_NAME.fullmatch(name):
        return _open_copy(name, cache_root, overrides)

    folder = hub.find_download(name, revision, weights=weights)
    if folder:
        checkpoint = FolderCheckpoint(name, folder, overrides)
        if checkpoint.kind is Kind.CHAT:
            hub.fetch_missing_template(name, folder)
        return checkpoint
    copy = copies.find_copy(cache_root, f"{name}:{limits.quantize}bit") if limits.quantize and not revision else None
    if copy:
        return copies.QuantizedCopy(name, copy, overrides, as_original=True)
    return _open_path(name, hub.download(name, revision, limits, weights=weights), overrides, weights)


def is_path(name: str) -> bool:
    """Return whether a name stands for something on this machine's disk, even if nothing is there."""
    looks_like_one = name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.lower().endswith(".gguf")
    return looks_like_one or os.path.exists(machine.user_path(name))


def _open_path(name: str, path: Path, overrides: Mapping[str, object] | None, weights: bool) -> Checkpoint:
    if not os.path.isdir(path):
        if name.lower().endswith(".gguf"):
            raise StartupError(_GGUF.format(name))
        raise StartupError(f"there is no folder {name}; give a model's folder, or a Hub id such as owner/name.")
    if weights and not is_whole(path):
        raise StartupError(f"{name} lacks config.json or its model*.safetensors files, so MLX can't load it.")
    return (copies.QuantizedCopy if copies.is_copy(path) else FolderCheckpoint)(name, path, overrides)


def _open_copy(name: str, cache_root: Path, overrides: Mapping[str, object] | None) -> Checkpoint:
    folder = copies.find_copy(cache_root, name)
    if not folder:
        original, _, bits = name.removesuffix("bit").rpartition(":")
        raise StartupError(f"there is no quantised copy {name}; `warmlm serve {original} --quantize {bits}` makes it.")
    return copies.QuantizedCopy(name, folder, overrides)
