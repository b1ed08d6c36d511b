"""Lets prompt lookup draft beside a costly drafter, since a passage that is being copied needs no model."""

from collections.abc import Mapping

from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter

_SURE_TOKENS = 2.5  # that lookup must expect to be accepted, for the other drafter to be passed over


class LookupFirst(Drafter):
    def __init__(self, lookup: Drafter, other: Drafter) -> None:
        self.label = other.label
        self._lookup = lookup
        self._other = other
        self._chosen: dict[Sequence, Drafter] = {}

    def open(self, sequence: Sequence) -> None:
        self._lookup.open(sequence)
        self._other.open(sequence)

    def follow_prefill(self, sequence: Sequence) -> None:
        self._other.follow_prefill(sequence)

    def chances(self, sequence: Sequence) -> list[float]:
        looked_up = self._lookup.chances(sequence)
        modelled = self._other.chances(sequence) if sum(looked_up) < _SURE_TOKENS else []
        prefers_model = sum(modelled) > sum(looked_up)
        self._chosen[sequence] = self._other if prefers_model else self._lookup
        return modelled if prefers_model else looked_up

    def seconds(self, length: int) -> float:
        return self._other.seconds(length) if self._other in self._chosen.values() else 0.0

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {}
        for drafter in (self._lookup, self._other):
            own = {sequence: length for sequence, length in lengths.items() if self._chosen[sequence] is drafter}
            drafts |= drafter.propose(own)
        return drafts

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._chosen[sequence].verified(sequence, drafted, accepted)

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        self._chosen.pop(sequence, None)
        self._lookup.release(sequence, keep=keep)
        self._other.release(sequence, keep=keep)
