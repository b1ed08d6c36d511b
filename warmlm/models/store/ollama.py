"""Finds Ollama's models: in Ollama's store, which is only read, and in ours. Importing this module is cheap.

A store has blobs, which are named by their hash and may be shared, and a manifest for each name that lists its blobs.
"""

import fcntl
import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.modelfile import Modelfile, read_modelfile
from warmlm.models.store.names import HUB_HOSTS, OLLAMA_PREFIX, canonical_name, names_hub, names_ollama

REGISTRY_HOST = "registry.ollama.ai"
_NAMESPACE = "library"
_TAG = "latest"
_PART = r"(\w[\w.-]{0,199})"  # never "..", and never a slash
_NAME = re.compile(f"(?:{_PART}/)?{_PART}(?::{_PART})?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
# The layers that decide how a model answers. Licences, vision encoders and draft heads are not read.
_ROLES = ("config", "model", "adapter", "template", "prompt", "system", "params", "messages")
_FINISHED = "manifests"
_UNFINISHED = "unfinished"  # in our store, the manifests of the pulls that are under way or were interrupted


@dataclass(frozen=True)
class OllamaModel:
    weights: Path
    modelfile: Modelfile


class Place(NamedTuple):
    """Where a model is in a registry, or under a store's manifests."""

    namespace: str
    model: str
    tag: str

    @property
    def name(self) -> str:
        """The name that can't be taken for a Hub id."""
        return canonical_name(f"{OLLAMA_PREFIX}{self.namespace}/{self.model}:{self.tag}")


@dataclass(frozen=True)
class OwnStore:
    """The models that warmlm has pulled from Ollama's registry. Several processes may change it at once."""

    cache_root: Path

    @property
    def folder(self) -> Path:
        return self.cache_root / "registry"

    def places(self) -> list[Place]:
        """Return the place of every model, finished or not."""
        paths = [path for state in (_FINISHED, _UNFINISHED) for path in _manifests_in(self.folder, state)]
        return sorted({Place(*path.parts[-3:]) for path in paths})

    def manifest(self, place: Place, state: str = _FINISHED) -> Path:
        return self.folder.joinpath(state, REGISTRY_HOST, *place)

    def files(self, place: Place) -> list[Path]:
        """Return a model's manifests, and its blobs, whole or partial. Other models may share the blobs."""
        files = []
        for manifest in (self.manifest(place), self.manifest(place, _UNFINISHED)):
            files.append(manifest)
            with suppress(StartupError):
                files += [file for blob in blobs_of(manifest).values() for file in (blob, blob.with_suffix(".part"))]
        return list(filter(os.path.isfile, files))

    def begin(self, place: Place, manifest: JsonObject) -> None:
        """Claim the blobs that a pull is about to fetch, so that removing another model leaves them."""
        with self._changing(place):
            self._write(self.manifest(place, _UNFINISHED), manifest)

    def finish(self, place: Place, manifest: JsonObject) -> None:
        """Make the name mean the version that has been fetched."""
        with self._changing(place):
            if not all(blob.is_file() for blob in _blobs_in(manifest, self.folder).values()):
                raise StartupError(f"{place.name} was removed or replaced while it was pulled; try again.")
            self._write(self.manifest(place), manifest)
            self.manifest(place, _UNFINISHED).unlink(missing_ok=True)

    def remove(self, place: Place) -> None:
        with self._changing(place):
            for state in (_FINISHED, _UNFINISHED):
                self.manifest(place, state).unlink(missing_ok=True)

    @contextmanager
    def _changing(self, place: Place) -> Iterator[None]:
        """Lock the store while a model's manifests change. Then delete its old blobs, unless a manifest lists them."""
        self.cache_root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            before = set(self.files(place))
            yield
            for file in before.difference(*map(self.files, self.places())):
                file.unlink(missing_ok=True)

    def _write(self, path: Path, manifest: JsonObject) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(".new")  # so that no reader sees half of a manifest
        scratch.write_text(json.dumps(manifest))
        scratch.replace(path)


def place_of(name: str) -> Place | None:
    """Return the place that a name such as llama3.2, qwen3:8b or user/model:tag stands for, if it is a valid one."""
    match = _NAME.fullmatch(canonical_name(name).removeprefix(OLLAMA_PREFIX))
    return Place(match[1] or _NAMESPACE, match[2], match[3] or _TAG) if match else None


def manifests_for(name: str, cache_root: Path) -> list[Path]:
    """Return the places of the manifests that would give a name its meaning. The first that exists does."""
    place = place_of(name)
    if not place:
        return []
    hosts = [REGISTRY_HOST] if names_ollama(name) else HUB_HOSTS if names_hub(name) else [REGISTRY_HOST, *HUB_HOSTS]
    ours = [OwnStore(cache_root).manifest(place)] if REGISTRY_HOST in hosts else []
    return ours + [store.joinpath(_FINISHED, host, *place) for store in _stores() for host in hosts]


def find_manifest(name: str, cache_root: Path) -> Path | None:
    return next(filter(os.path.isfile, manifests_for(name, cache_root)), None)


def find_model(name: str, cache_root: Path) -> OllamaModel | None:
    path = find_manifest(name, cache_root)
    if not path:
        return None
    blobs = blobs_of(path)
    if "model" not in blobs:
        raise StartupError(f"Ollama's {name} has no GGUF weights on this machine.")
    config = blobs.pop("config", None)
    return OllamaModel(blobs["model"], read_modelfile(name, blobs, read_json(config) if config else {}))


def list_models(cache_root: Path) -> dict[str, Path]:
    """Return the weights of each model in Ollama's own store, by its name and tag."""
    found: dict[str, Path] = {}
    for path in [path for store in _stores() for path in _manifests_in(store, _FINISHED)]:
        namespace, model, tag = path.parts[-3:]
        name = f"{namespace}/{model}:{tag}".removeprefix(f"{_NAMESPACE}/")
        weights = weights_of(path)
        if weights and path == find_manifest(name, cache_root):
            found[name] = weights
    return found


def weights_of(manifest: Path) -> Path | None:
    """Return a model's GGUF file, if it is on this machine."""
    try:
        weights = blobs_of(manifest).get("model")
    except StartupError:
        return None
    return weights if weights and os.path.isfile(weights) else None


def layers_of(manifest: JsonObject) -> dict[str, JsonObject]:
    """Return the layers that warmlm reads, by their roles."""
    listed = manifest.get("layers")
    layers = [layer for layer in listed if isinstance(layer, dict)] if isinstance(listed, list) else []
    roles = {str(layer.get("mediaType")).removeprefix(_LAYER_TYPE): layer for layer in layers}
    config = manifest.get("config")
    if isinstance(config, dict) and config.get("digest"):
        roles["config"] = config
    return {role: roles[role] for role in _ROLES if role in roles}


def hash_of(layer: JsonObject) -> str | None:
    digest = _DIGEST.fullmatch(str(layer.get("digest")))
    return digest[1] if digest else None


def blob_path(store: Path, sha256: str) -> Path:
    return store / "blobs" / f"sha256-{sha256}"


def blobs_of(manifest: Path) -> dict[str, Path]:
    return _blobs_in(read_json(manifest), manifest.parents[4])


def _blobs_in(manifest: JsonObject, store: Path) -> dict[str, Path]:
    hashes = {role: hash_of(layer) for role, layer in layers_of(manifest).items()}
    return {role: blob_path(store, sha256) for role, sha256 in hashes.items() if sha256}


def _manifests_in(store: Path, state: str) -> list[Path]:
    return list(map(Path, glob.glob(f"{glob.escape(str(store))}/{state}/*/*/*/*")))


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    if chosen:
        return [Path(chosen)]
    return [machine.home_folder() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]  # or its service's
