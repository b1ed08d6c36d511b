"""Reads the manifest of a quantised copy from 2b642d3, which has the original's name and a CRC-32."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.checkpoint.files import read_json
from warmlm.models.store.names import UNNAMED, canonical_name
from warmlm.origin import Origin

_CALIBRATED = ({"calibrated": True}, {"calibrated": True, "vision": True})  # as the folder's name covers it


@dataclass(frozen=True)
class _Original:
    copy: Path

    def fingerprint(self) -> bytes:
        return (self.copy / "source.fingerprint").read_bytes()


def infer_origin(folder: Path, manifest: JsonObject) -> Origin:
    original = [_Original(folder)]
    checkpoint = files_digest(original)
    bits = read_json(folder / "config.json")["quantization"]["bits"]
    # Calibration may find no principal directions, so the lack of their file proves nothing.
    named_as_calibrated = any(folder.name.startswith(files_digest(original, each)[:32]) for each in _CALIBRATED)
    calibrated = named_as_calibrated or (folder / "principal.safetensors").exists()
    name = manifest["original"]
    if not name:  # it was made with --model-config, which only the folder's name covers
        return Origin(UNNAMED, checkpoint, folder.name, bits, calibrated)
    return Origin(canonical_name(str(name)), checkpoint, checkpoint, bits, calibrated)


def fails_crc(manifest: JsonObject, chunks: Iterable[bytes]) -> bool:
    """Return whether a copy's files differ from the CRC-32 in its manifest. One with no manifest is not read."""
    if "crc32" not in manifest:
        return False
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return bool(checksum != manifest["crc32"])
