"""What an engine needs of a runner, whichever forward path it takes."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Literal, Protocol

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.inference.kv.arrays import Array as Array
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.source import KVSource
from warmlm.inference.kv.state import SequenceCache

RunnerKind = Literal["plan", "graph", "remote"]


@dataclass(frozen=True)
class Span:
    """One sequence's part in a forward pass: its next tokens."""

    state: SequenceCache
    tokens: list[int] | mx.array  # a lazy array if the token is still being sampled
    wanted: int  # how many of the last tokens need logits
    embeddings: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # of image tokens, by position
    positions: NDArray[np.int32] | None = None  # [token, 3]: time, row and column for multi-section RoPE
    blocks: tuple[range, ...] = ()  # positions in the sequence that attend both ways; each ends inside this span
    blocks_in_full_layers: bool = True  # if not, the layers without a window stay causal
    adapter: int = 0  # the number of its LoRA adapter, or 0 for none
    depths: Sequence[int] = ()  # if the tokens are a tree in depth-first order, each one's distance from the first


class WeightsLost(OSError):
    """A file of mapped weights was cut short or can't be read, so the model has to be loaded again."""


class Runner(KVSource, Protocol):
    """Computes forward passes. A runner that computes inside `run` inherits `launch` and `wait` from here."""

    kind: RunnerKind
    max_rows: int  # the most tokens that a pass should have
    xp: ModuleType = np  # the module of the logits' type
    takes_trees: bool = False  # whether a span may have `depths`

    def run(self, spans: list[Span]) -> Sequence[Array]:
        """Advance each span's state, and return its logits as [wanted, width]. If `lazy`, `launch` must follow."""

    def launch(self, spans: list[Span], outputs: Sequence[Array]) -> list[Array]:
        """Start computing `outputs` and the spans' states, and return what `wait` needs."""
        return []

    def wait(self, launched: list[Array]) -> None:
        """Block until a launched pass is done."""
        return

    def keep_branch(self, state: SequenceCache, start: int, rows: list[int]) -> None:
        """After a pass over a tree that began at `start`, give the KV of these of its rows consecutive positions."""
        assert self.takes_trees

    def prefill(self, state: SequenceCache, tokens: list[int]) -> None:
        spans = [Span(state, tokens, 0)]
        self.run(spans)
        self.wait(self.launch(spans, []))


class LocalRunner(Runner, Protocol):
    """A runner whose weights are in this process."""

    model: nn.Module
    weight_bytes: int
    arithmetic: str  # what decides the KV's bits, beside the weights and the back end; the disk cache files KV under it

    def footprint(self, probe: SequenceCache) -> Footprint:
        """Return the memory that a sequence takes. `probe` is one of this runner's states."""
        return probe.footprint(self.max_rows)

    def building(self) -> AbstractContextManager[None]:
        """Return the context manager that every call of the model needs, which installs the back end's hooks."""
