"""Drafts with a small model that the user has downloaded anyway. It is loaded late, so that no start waits for it."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from warmlm.errors import one_line
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter, IdleTime
from warmlm.inference.engines.decode.speculative.draft import Draft
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.kv.store import KVStore

log = logging.getLogger("warmlm")

MOST_TOKENS = 8192  # of all the sequences that the draft model follows at once
_SEARCH_AT_SEQUENCE = 2  # so that a command that asks one question never pays for it
# Catching up with a long prompt costs more than a short reply repays. So it waits until the reply has grown.
_FREE_BACKLOG = 256  # tokens
_BACKLOG_PER_REPLY_TOKEN = 8


@dataclass(frozen=True)
class FoundModel:
    drafter: ModelDrafter
    store: KVStore


# Loads the model that a search has found, or returns None if there is no room for it.
Load = Callable[[IdleTime], FoundModel | None]


class FoundDrafter(Drafter):
    def __init__(self, label: str, search: Callable[[], Future[Load | None]]) -> None:
        self.label = label
        self._search = search
        self._searching: Future[Load | None] | None = None
        self._sequences_seen = 0
        self._found: FoundModel | None = None
        self._drafter = Drafter()
        self._followed: set[Sequence] = set()

    def start(self, costs: CostModel) -> None:
        self._costs = costs

    def open(self, sequence: Sequence) -> None:
        if sequence.job.background:
            return
        self._sequences_seen += 1
        if self._sequences_seen == _SEARCH_AT_SEQUENCE:
            self._searching = self._search()

    def use_idle_time(self, idle: IdleTime) -> bool:
        if not (self._searching and self._searching.done()):
            return False
        searching, self._searching = self._searching, None
        try:
            load = searching.result()
            self._found = load(idle) if load else None
        except Exception as error:  # the user did not ask for this model, so nothing is wrong with the server
            log.info("drafting without a draft model: %s", one_line(error))
        if self._found:
            self._drafter = self._found.drafter
            self._drafter.start(self._costs)
        return True

    def chances(self, sequence: Sequence) -> list[float]:
        if not self._found:
            return []
        if sum(len(each.tokens) for each in {*self._followed, sequence}) > MOST_TOKENS:
            self.release(sequence, keep=False)
            return []
        if sequence not in self._followed:
            self._followed.add(sequence)
            self._drafter.open(sequence)
        if self._found.drafter.backlog(sequence) > _FREE_BACKLOG + _BACKLOG_PER_REPLY_TOKEN * sequence.generated:
            return []
        return self._drafter.chances(sequence)

    def seconds(self, length: int) -> float:
        return self._drafter.seconds(length)

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        return self._drafter.propose(lengths)

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._drafter.verified(sequence, drafted, accepted)

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        self._followed.discard(sequence)
        self._drafter.release(sequence, keep=keep)

    def close(self) -> list[Future[None]]:
        return [self._found.store.close()] if self._found else []
