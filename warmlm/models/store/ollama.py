"""Finds the models that Ollama has downloaded, so that they are served in place. Importing this module is cheap."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.models.checkpoint.files import read_json
from warmlm.models.checkpoint.modelfile import Modelfile, read_modelfile

_HOST = "registry.ollama.ai"
_NAMESPACE = "library"
_TAG = "latest"
_NAME = re.compile(r"(?:(?:(\w[\w.-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaModel:
    weights: Path
    modelfile: Modelfile


def find_model(name: str) -> OllamaModel | None:
    """Return the model that Ollama knows by this name, such as llama3.2 or qwen3:8b."""
    match = _NAME.fullmatch(name)
    if not match:
        return None
    parts = (match[1] or _HOST, match[2] or _NAMESPACE, match[3], match[4] or _TAG)
    for store in _stores():
        manifest = store.joinpath("manifests", *parts)
        if os.path.isfile(manifest):
            return _read_manifest(name, manifest, store)
    return None


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    if chosen:
        return [Path(chosen)]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]  # the second is its service's


def _read_manifest(name: str, path: Path, store: Path) -> OllamaModel:
    manifest = read_json(path)
    layers = {}  # each blob, by its role: "model", "params", "system" and others
    listed = manifest.get("layers")
    for layer in listed if isinstance(listed, list) else ():
        blob = _blob_of(layer, store)
        if blob:
            layers[str(layer.get("mediaType")).removeprefix(_LAYER_TYPE)] = blob
    if "model" not in layers:
        raise StartupError(f"Ollama's {name} has no GGUF weights on this machine.")
    config = _blob_of(manifest.get("config"), store)
    return OllamaModel(layers["model"], read_modelfile(name, layers, read_json(config) if config else {}))


def _blob_of(layer: object, store: Path) -> Path | None:
    digest = _DIGEST.fullmatch(str(layer.get("digest"))) if isinstance(layer, dict) else None
    return store / "blobs" / f"sha256-{digest[1]}" if digest else None
