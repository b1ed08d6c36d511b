"""What a sequence needs of each layer's cache. A new kind of layer is one class that meets one of these protocols.

Full, sliding, chunked and latent attention keep something for each token, and are `TokenCache`s. Recurrent layers
(gated delta rule, Mamba, short convolutions) keep a state of a fixed size, and are `StateCache`s.
"""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from warmlm.cache.rows import Rows
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.footprint import Footprint


class LayerCache(Protocol):
    """One layer's cache for one sequence. A runner appends to it, in the way that its forward path needs."""

    @property
    def nbytes(self) -> int:
        """Return the memory that the cache takes now."""

    @property
    def is_stacked(self) -> bool:
        """Return whether the cache shares a buffer with the other sequences of a batch. Only a GPU's ever do."""
        return False

    def footprint(self, max_rows: int) -> Footprint:
        """Return the most memory that the cache can take, when no pass has more than `max_rows` tokens."""

    def arrays(self) -> list[mx.array]:
        """Return the MLX arrays that must be evaluated after a pass."""

    def reserve(self, count: int) -> None:
        """Make room to append `count` tokens."""

    def move_to(self, length: int) -> None:
        """Set the number of tokens in the cache. This follows each pass, rollback and import."""

    def mark(self) -> object:
        """Note that the next tokens may be undone, and return what `roll_back` needs for that."""

    def roll_back(self, length: int, mark: object) -> int | None:
        """Undo any tokens past `length` and return it, or return None after going all the way back to `mark`."""

    def unstack(self) -> None:
        """Copy the cache out of the buffer that it shares, if any."""
        return


class TokenCache(LayerCache, Protocol):
    """A cache that the prefix cache stores as one row of bytes for each token."""

    def export_rows(self, start: int, end: int) -> list[Array]:
        """Return arrays of [position, head, size]. A token's row is its part of each, one after the other."""

    def import_rows(self, rows: Rows) -> None:
        """Append rows that were exported."""


@dataclass(frozen=True)
class StoredArray:
    """One array of a recurrent state, as a snapshot holds it. `data` belongs to the prefix cache: copy it."""

    dtype: str
    shape: tuple[int, ...]
    data: Rows


class StateCache(LayerCache, Protocol):
    """A cache that the prefix cache stores whole, in a snapshot."""

    def export_state(self) -> list[Array | None]:
        """Return the state's arrays, with None for one that the model has not made."""

    def import_state(self, arrays: list[StoredArray | None]) -> None:
        """Replace the state with one that `export_state` gave."""
