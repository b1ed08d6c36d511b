"""The part of a runner that the KV store uses."""

from typing import Protocol

from warmlm.inference.kv.state import Layout, SequenceCache


class KVSource(Protocol):
    layout: Layout
    width: int  # of the logits, so the ids below this are tokens
    lazy: bool = False  # whether results are unevaluated MLX arrays; if not, they are numpy arrays
    free_bytes: int = 0  # memory that nothing else needs for now, which may be used to pad a batch

    def new_state(self) -> SequenceCache:
        """Return the caches for a new sequence."""

    def prefill(self, state: SequenceCache, tokens: list[int]) -> None:
        """Advance `state` by `tokens`, and wait until that is done."""
