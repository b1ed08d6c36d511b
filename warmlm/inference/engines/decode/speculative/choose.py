"""Puts together the drafters that --draft asks for."""

from collections.abc import Callable
from concurrent.futures import Future

from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.combined import BestOf
from warmlm.inference.engines.decode.speculative.forced import ForcedDrafter
from warmlm.inference.engines.decode.speculative.found import FoundDrafter, Load
from warmlm.inference.engines.decode.speculative.learned.drafter import LearnedDrafter
from warmlm.inference.engines.decode.speculative.learned.knowledge import Knowledge
from warmlm.inference.engines.decode.speculative.learned.table import EXAMPLE
from warmlm.inference.engines.decode.speculative.lookup import LookupDrafter
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Runner
from warmlm.settings import Settings

_LEAST_LEARNING_BYTES = 192 * 2**20  # of weights; a smaller model's pass is too quick to repay the drafter's time
_TABLE_SHARE = 1 / 40  # of the weights' size
_CACHED_READ = 0.4  # of the time that the same bytes take from memory
_EXAMPLES = range(2**14, 2**17)  # that a table has room for


def choose_drafter(
    settings: Settings,
    runner: Runner,
    store: KVStore,
    weight_bytes: int,
    named: Drafter | None = None,
    search: Callable[[], Future[Load | None]] | None = None,
) -> Drafter:
    """`named` is the draft model or the head that --draft names, if it does. `search` looks for a draft model."""
    if settings.draft == "none" or not runner.layout.known:
        return Drafter()
    longest = longest_draft(settings)
    drafters = [ForcedDrafter(longest), LookupDrafter(longest)]
    if named:
        drafters.append(named)
    elif settings.draft in ("auto", "learned") and weight_bytes >= _LEAST_LEARNING_BYTES:
        capacity = min(max(int(weight_bytes * _TABLE_SHARE) // EXAMPLE.itemsize, _EXAMPLES.start), _EXAMPLES.stop)
        knowledge = Knowledge(store.cache, capacity, runner.width)
        # Each branch of a tree reads the KV cache again, though from the processor's cache.
        branch_cost = _CACHED_READ * runner.layout.row_bytes / weight_bytes if runner.takes_trees else None
        drafters.append(LearnedDrafter(knowledge, longest, branch_cost))
        if search and settings.draft == "auto":
            drafters.append(FoundDrafter(LearnedDrafter.label, search))
    return BestOf(*drafters)


def longest_draft(settings: Settings) -> int | None:
    return settings.block_size - 1 if settings.block_size else None  # a block begins with a token that is known
