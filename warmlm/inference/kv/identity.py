"""Names everything that shapes a model's KV, so that the disk cache never serves it to another model."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.transfer import Export
from warmlm.models.hub import read_json

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def files_digest(folders: Iterable[Path], overrides: Mapping[str, Any] | None = None) -> str:
    """Of models' and adapters' folders, and of changes to the configuration."""
    digest = hashlib.sha256(json.dumps(dict(overrides or {}), sort_keys=True).encode())
    for folder in folders:
        for path in (folder / "config.json", folder / "adapter_config.json"):
            digest.update(path.read_bytes() if path.exists() else b"")
        for path in sorted(folder.glob("*.safetensors")):
            digest.update(_fingerprint(path))
    return digest.hexdigest()


def contents_digest(folder: Path) -> str:
    """The same for a copy on another machine. It samples the weights, so it tells models apart and not bit rot."""
    digest = hashlib.sha256(json.dumps(read_json(folder / "config.json"), sort_keys=True).encode())
    for path in sorted(folder.glob("model*.safetensors")):
        digest.update(f"{path.name} {path.stat().st_size}".encode() + _samples(path))
    return digest.hexdigest()


@dataclass(frozen=True)
class Identity:
    digest: str  # of everything that shapes the KV
    checkpoint: str  # of the weights, settings and back end alone, which an upgrade does not change


def identity_of(files: str, quantize: int | None, backend: str, probe: SequenceCache, arithmetic: str = "") -> Identity:
    """Return a model's identity. `probe` has run a few fixed tokens, and `arithmetic` is its runner's.

    The probe's KV stands for the code, so an upgrade changes the digest only if it changes the results.
    """
    digest = hashlib.sha256(repr((files, quantize, backend)).encode())
    checkpoint = digest.hexdigest()[:16]
    export = Export(probe)
    parts = [export.rows(0, probe.length), export.snapshot()]
    export.finish()
    for part in parts:
        digest.update(part.tobytes())
    digest.update(arithmetic.encode())
    return Identity(digest.hexdigest(), checkpoint)


def _fingerprint(path: Path) -> bytes:
    """Hashing gigabytes would slow every start. The Hub's cache names files by their hash; for others we sample."""
    status, target = path.stat(), path.resolve()
    if target.parent.name == "blobs":
        return target.name.encode()
    return f"{path.name} {status.st_size} {status.st_mtime_ns}".encode() + _samples(path)


def _samples(path: Path) -> bytes:
    size, parts = path.stat().st_size, []
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(size * index // _SAMPLES)
            parts.append(file.read(_SAMPLE_BYTES))
    return b"".join(parts)
