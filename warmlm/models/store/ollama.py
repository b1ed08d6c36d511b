"""Finds the models that Ollama has downloaded, so that they are served in place. Importing this module is cheap."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.modelfile import Modelfile, read_modelfile
from warmlm.models.store.names import HUB_HOSTS, canonical_name

_HOST = "registry.ollama.ai"
_NAMESPACE = "library"
_TAG = "latest"
_NAME = re.compile(r"(?:(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaModel:
    weights: Path
    modelfile: Modelfile


def manifests_for(name: str) -> list[Path]:
    """Return the places of the manifests that would give a name, such as llama3.2 or qwen3:8b, its meaning."""
    match = _NAME.fullmatch(canonical_name(name))
    if not match:
        return []
    parts = (match[1] or _NAMESPACE, match[2], match[3] or _TAG)
    return [store.joinpath("manifests", host, *parts) for store in _stores() for host in (_HOST, *HUB_HOSTS)]


def find_model(name: str) -> OllamaModel | None:
    path = next(filter(os.path.isfile, manifests_for(name)), None)
    if not path:
        return None
    blobs = _blobs_of(path)
    if "model" not in blobs:
        raise StartupError(f"Ollama's {name} has no GGUF weights on this machine.")
    config = blobs.pop("config", None)
    return OllamaModel(blobs["model"], read_modelfile(name, blobs, read_json(config) if config else {}))


def list_models() -> dict[str, Path]:
    """Return the weights of each model, by its name and tag."""
    found: dict[str, Path] = {}
    for path in [path for store in _stores() for path in glob.glob(f"{glob.escape(str(store))}/manifests/*/*/*/*")]:
        namespace, model, tag = Path(path).parts[-3:]
        name = f"{namespace}/{model}:{tag}".removeprefix(f"{_NAMESPACE}/")
        with suppress(StartupError):
            weights = _blobs_of(Path(path)).get("model")
            if weights and os.path.isfile(weights) and Path(path) in manifests_for(name):
                found.setdefault(name, weights)
    return found


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    if chosen:
        return [Path(chosen)]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]  # the second is its service's


def _blobs_of(path: Path) -> dict[str, Path]:
    """Return the blobs that a manifest lists, by their roles: "config", "model", "params", "system" and others."""
    manifest = read_json(path)
    listed = manifest.get("layers")
    layers = [layer for layer in listed if isinstance(layer, dict)] if isinstance(listed, list) else []
    roles = {str(layer.get("mediaType")).removeprefix(_LAYER_TYPE): layer for layer in layers}
    blobs = {}
    for role, layer in (roles | {"config": manifest.get("config")}).items():
        digest = _DIGEST.fullmatch(str(layer.get("digest"))) if isinstance(layer, dict) else None
        if digest:
            blobs[role] = path.parents[4] / "blobs" / f"sha256-{digest[1]}"
    return blobs
