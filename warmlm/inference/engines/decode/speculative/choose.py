"""Puts together the drafters that --draft asks for."""

from collections.abc import Callable
from concurrent.futures import Future

from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.combined import BestOf
from warmlm.inference.engines.decode.speculative.forced import ForcedDrafter
from warmlm.inference.engines.decode.speculative.found import FoundDrafter, Load
from warmlm.inference.engines.decode.speculative.learned.drafter import LearnedDrafter, memory_needed
from warmlm.inference.engines.decode.speculative.learned.knowledge import Knowledge
from warmlm.inference.engines.decode.speculative.learned.table import EXAMPLE
from warmlm.inference.engines.decode.speculative.lookup import LookupDrafter
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Runner
from warmlm.settings import Settings

_LEAST_LEARNING_BYTES = 192 * 2**20  # of weights; a smaller model's pass is too quick to repay the drafter's time
_TABLE_SHARE = 1 / 40  # of the weights' size
_ROOM_SHARE = 1 / 20  # the most that learning takes, of the memory that the weights leave
_EXAMPLES = range(2**14, 2**17)  # that a table has room for


def choose_drafter(
    settings: Settings,
    runner: Runner,
    store: KVStore,
    weight_bytes: int,
    room: int,
    named: Drafter | None = None,
    search: Callable[[], Future[Load | None]] | None = None,
) -> Drafter:
    """`room` is the memory that the weights leave, and `search` looks for a draft model.

    `named` is the draft model or the head that --draft names, if it does.
    """
    if settings.draft == "none" or not runner.layout.known:
        return Drafter()
    longest = longest_draft(settings)
    drafters = [ForcedDrafter(longest), LookupDrafter(longest)]
    if named:
        drafters.append(named)
    elif settings.draft in ("auto", "learned") and weight_bytes >= _LEAST_LEARNING_BYTES:
        drafters += _learned(settings, runner, store, weight_bytes, room)
        if search and room and settings.draft == "auto":
            drafters.append(FoundDrafter(drafters[-1].label, search))
    return BestOf(*drafters)


def _learned(settings: Settings, runner: Runner, store: KVStore, weight_bytes: int, room: int) -> list[Drafter]:
    """Return the learned drafter, unless conversations need its memory more."""
    capacity = min(max(int(weight_bytes * _TABLE_SHARE) // EXAMPLE.itemsize, _EXAMPLES.start), _EXAMPLES.stop)
    if memory_needed(capacity, runner.width) > room * _ROOM_SHARE:
        return []
    knowledge = Knowledge(store.cache, capacity, runner.width)
    return [LearnedDrafter(knowledge, longest_draft(settings), trees=runner.takes_trees)]


def longest_draft(settings: Settings) -> int | None:
    return settings.block_size - 1 if settings.block_size else None  # a block begins with a token that is known
