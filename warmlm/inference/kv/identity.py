"""Names everything that shapes a model's KV, so that the disk cache never serves it to another model."""

import hashlib
from dataclasses import dataclass

from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.transfer import Export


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
