"""What the KV store needs of whoever computes the KV. Every runner meets it."""

from typing import Protocol

from warmlm.inference.kv.state import Layout, SequenceCache


class KVSource(Protocol):
    layout: Layout
    width: int  # of the logits, so the ids below this are tokens
    lazy: bool = False  # whether results are MLX's arrays that are not yet computed, or numpy's
    free_bytes: int = 0  # memory that nothing else needs for now, which may be used to pad a batch

    def new_state(self) -> SequenceCache:
        """Return the caches for a new sequence."""

    def prefill(self, state: SequenceCache, tokens: list[int]) -> None:
        """Advance `state` by `tokens`, and wait until that is done."""
