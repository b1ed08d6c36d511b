"""Puts things into the cache folder and the stores of other programs, as serving a model or they would."""

import hashlib
import json

import mlx.core as mx
import numpy as np

from support.ggufs import converted, write_gguf
from warmlm.kernels.mapped_files import header_for
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.store import inventory
from warmlm.origin import Origin

KEYS, TENSORS = converted("llama", "llama")


def listed(root):
    return [model.name for model in inventory.list_models(root)]


def retrain(folder, factor=1.5):
    """Give a model's folder other weights."""
    weights = {name: array * factor for name, array in mx.load(str(folder / "model.safetensors")).items()}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


def llama_gguf(path, seed=0, *, architecture="llama", tensors=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    own = {"output_norm.weight": np.full_like(TENSORS["output_norm.weight"], 1 + seed)}
    return write_gguf(path, architecture, KEYS, TENSORS | own | (tensors or {}), **options)


def pack(root, checkpoint, quantize=None, calibrated=False):
    """Write a file of packed weights that has a header and nothing else."""
    digest = files_digest([checkpoint])
    header = header_for(Origin(checkpoint.name, digest, digest, quantize, calibrated))
    path = root / "packed" / f"{hashlib.sha256(header).hexdigest()[:32]}.packed"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header)
    return path


def into_ollama(store, place, file=None):
    """Write a manifest, such as registry.ollama.ai/library/tiny/latest, with a GGUF file as its only layer."""
    layers = []
    if file:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(file.read_bytes())
        layers.append({"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"})
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": layers}))
