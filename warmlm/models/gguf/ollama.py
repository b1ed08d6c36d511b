"""Finds the models that Ollama has downloaded, so that they are served in place. Importing this module is cheap."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from warmlm.errors import StartupError
from warmlm.models.files import Json, read_json

log = logging.getLogger(__name__)

_HOST = "registry.ollama.ai"
_NAMESPACE = "library"
_TAG = "latest"
_NAME = re.compile(r"(?:(?:(\w[\w.-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class OllamaModel:
    name: str
    layers: dict[str, Path]  # each blob, by its role: "model", "params", "system", "adapter" and others

    def sampling(self) -> Json:
        """Return the sampling defaults of its Modelfile. Refuse or report the parts of it that are not applied."""
        if "adapter" in self.layers:
            raise StartupError(f"Ollama's {self.name} has a GGUF adapter, which warmlm does not read.")
        if "system" in self.layers:
            log.warning("the system prompt in Ollama's %s is not applied; set one with --config", self.name)
        stated = read_json(self.layers["params"]) if "params" in self.layers else {}
        renamed = {"repetition_penalty": stated["repeat_penalty"]} if "repeat_penalty" in stated else {}
        return {key: stated[key] for key in _SAMPLING_KEYS if key in stated} | renamed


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


def _read_manifest(name: str, manifest: Path, store: Path) -> OllamaModel:
    layers = {}
    listed = read_json(manifest).get("layers")
    for layer in listed if isinstance(listed, list) else ():
        digest = _DIGEST.fullmatch(str(layer.get("digest"))) if isinstance(layer, dict) else None
        if digest:
            layers[str(layer.get("mediaType")).removeprefix(_LAYER_TYPE)] = store / "blobs" / f"sha256-{digest[1]}"
    if "model" not in layers:
        raise StartupError(f"Ollama's {name} has no GGUF weights on this machine.")
    return OllamaModel(name, layers)
