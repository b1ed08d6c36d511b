"""Names everything that shapes a model's KV, so that the disk cache never serves it to another model."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from warmlm.inference.state import State

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def identity_of(folders: Iterable[Path], quantize: int | None, backend: str, probe: State) -> str:
    """`probe` has run a few fixed tokens.

    Its KV stands for the code: an upgrade that changes the arithmetic starts a fresh cache, and any other stays warm.
    """
    digest = hashlib.sha256(repr((quantize, backend)).encode())
    for folder in folders:
        digest.update((folder / "config.json").read_bytes())
        for path in sorted(folder.glob("*.safetensors")):
            digest.update(_fingerprint(path))
    digest.update(probe.rows(0, probe.length).tobytes())
    digest.update(probe.snapshot().tobytes())
    return digest.hexdigest()


def _fingerprint(path: Path) -> bytes:
    """Hashing gigabytes would slow every start. The Hub's cache names files by their hash; for others we sample."""
    status, target = path.stat(), path.resolve()
    if target.parent.name == "blobs":
        return target.name.encode()
    parts = [f"{path.name} {status.st_size} {status.st_mtime_ns}".encode()]
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(status.st_size * index // _SAMPLES)
            parts.append(file.read(_SAMPLE_BYTES))
    return b"".join(parts)
