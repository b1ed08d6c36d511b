"""What a decode engine is made of: the runner, the prefix cache, the drafter and the vision encoder."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Runner, Span

if TYPE_CHECKING:
    from warmlm.inference.engines.decode.images import ImageEncoding

DRAFT_SHARE = 1 / 8  # of the prefix cache's budgets, for a draft model's KV


@dataclass(frozen=True)
class DecodeParts:
    runner: Runner
    store: KVStore
    drafter: Drafter
    footprint: Footprint  # of one sequence, in the target and the draft model together
    step_seconds: float  # of a pass over one token
    on_gpu: bool = False
    draft_store: KVStore | None = None  # the prefix cache of a draft model or an MTP head
    images: "ImageEncoding | None" = None
    adapters: tuple[str, ...] = ()  # a digest of each adapter that a request may name

    def close(self) -> list[Future[None]]:
        """Return a future for each prefix cache, which is done once that is on disk."""
        flushes = self.drafter.close()
        if self.images:
            self.images.close()
        return flushes + [store.close() for store in (self.store, self.draft_store) if store]


def warm_up(
    runner: Runner, forward: Callable[[list[Span]], Sequence[object]] | None = None
) -> tuple[SequenceCache, float]:
    """Run a few fixed tokens, by `forward` if it is given. Return their KV, and the time of a one-token pass."""
    state = runner.new_state()
    seconds = 0.0
    for tokens in ([1, 2], [3]):
        spans = [Span(state, tokens, 1)]
        started = time.perf_counter()
        if forward:
            forward(spans)
        else:
            runner.wait(runner.launch(spans, runner.run(spans)))
        seconds = time.perf_counter() - started
    return state, seconds
