"""Everything that determines a model's KV. The disk cache serves a file only to the identity that wrote it."""

import hashlib
import json
from dataclasses import asdict, dataclass

from warmlm.origin import Origin


@dataclass(frozen=True)
class Identity:
    origin: Origin
    backend: str
    arithmetic: str  # changes whenever the code gives other results for the same weights
    kv_bits: int | None = None
    is_draft: bool = False

    @property
    def model_digest(self) -> str:
        """A digest of the weights and options. It stays the same after an upgrade, or if the model is renamed."""
        origin = self.origin
        return _digest([origin.files, origin.quantize, origin.calibrated, self.kv_bits, self.backend])

    @property
    def digest(self) -> str:
        return _digest([self.model_digest, self.arithmetic])

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Identity":
        """Raise `ValueError`, `LookupError` or `TypeError` for text that `to_json` did not write."""
        fields = json.loads(text)
        return cls(**{**fields, "origin": Origin(**fields["origin"])})


def _digest(values: list[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
