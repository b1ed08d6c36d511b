"""Lets several drafters serve one model, since a passage that is being copied needs no costly one."""

from collections.abc import Mapping
from concurrent.futures import Future

from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter, IdleTime, Verdict
from warmlm.inference.engines.decode.speculative.draft import Draft

_SURE_TOKENS = 2.5  # that a drafter must expect to be accepted, for the later ones to be passed over


class BestOf(Drafter):
    """At each step of a sequence, the drafter that promises the most tokens a second makes the draft."""

    def __init__(self, *drafters: Drafter) -> None:
        """Take the drafters with the cheapest first."""
        self.label = drafters[-1].label
        self.nbytes = sum(drafter.nbytes for drafter in drafters)
        self._drafters = drafters
        self._chosen: dict[Sequence, Drafter] = {}

    @property
    def reads_logits(self) -> bool:
        return any(drafter.reads_logits for drafter in self._drafters)

    def start(self, costs: CostModel) -> None:
        self._costs = costs
        for drafter in self._drafters:
            drafter.start(costs)

    def open(self, sequence: Sequence) -> None:
        for drafter in self._drafters:
            drafter.open(sequence)

    def follow_prefill(self, sequence: Sequence) -> None:
        for drafter in self._drafters:
            drafter.follow_prefill(sequence)

    def chances(self, sequence: Sequence) -> list[float]:
        offers = {}
        for drafter in self._drafters:
            chances = drafter.chances(sequence)
            is_sure = sum(chances) >= _SURE_TOKENS
            if chances and (is_sure or not (drafter.is_rough and self.reads_logits)):
                offers[drafter] = chances
            if is_sure:
                break
        if not offers:
            self._chosen.pop(sequence, None)
            return []
        best = next(iter(offers))
        if len(offers) > 1:
            best = max(offers, key=lambda drafter: self._costs.best_rate(offers[drafter], drafter.seconds))
        self._chosen[sequence] = best
        return offers[best]

    def seconds(self, length: int) -> float:
        return sum(drafter.seconds(length) for drafter in set(self._chosen.values()))

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        drafts: dict[Sequence, Draft] = {}
        for drafter in self._drafters:
            own = {sequence: length for sequence, length in lengths.items() if self._chosen[sequence] is drafter}
            drafts |= drafter.propose(own) if own else {}
        return drafts

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._chosen[sequence].verified(sequence, drafted, accepted)

    def learn(self, sequence: Sequence, verdict: Verdict) -> None:
        for drafter in self._drafters:
            drafter.learn(sequence, verdict)

    def end_step(self, sequences: int, build_seconds: float) -> None:
        for drafter in self._drafters:
            drafter.end_step(sequences, build_seconds)

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        self._chosen.pop(sequence, None)
        for drafter in self._drafters:
            drafter.release(sequence, keep=keep)

    def use_idle_time(self, idle: IdleTime) -> bool:
        return any(drafter.use_idle_time(idle) for drafter in self._drafters)

    def close(self) -> list[Future[None]]:
        return [flushed for drafter in self._drafters for flushed in drafter.close()]
