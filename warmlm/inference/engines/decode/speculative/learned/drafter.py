"""Grows a draft from the mixer's chances, and rests while its time is not repaid."""

import heapq
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter, Verdict
from warmlm.inference.engines.decode.speculative.draft import Draft, Path
from warmlm.inference.engines.decode.speculative.learned.context import Context
from warmlm.inference.engines.decode.speculative.learned.knowledge import Knowledge
from warmlm.inference.engines.decode.speculative.learned.mixer import Scored
from warmlm.inference.engines.decode.speculative.learned.table import Floats, Tokens, table_bytes

_LONGEST_DRAFT = 15
_MOST_SEQUENCES = 4  # that it follows at once; a larger batch has no rows to spare
_ROWS_OF_A_CONTEXT = 12  # of logits, that a sequence's context holds on to, with a usual draft
_BRANCHES = 4  # the most that one row has
_USUAL_CHANCE = 0.5  # of a likely token's best successor; a token is not extended if even that would not pay
_DEAREST_ROW = 0.45  # as a share of a token's time; from here on, too few guesses would pay

# The balance is counted in steps.
_FIRST_BALANCE = 12.0
_GREATEST_BALANCE = 24.0
_WAKING_BALANCE = 8.0
_ALLOWANCE = 0.015  # for each step of rest, so this is the most that the drafter loses in the long run
_LOOKUP_GAIN = 0.04  # what prompt lookup would have saved in a step
# With fewer examples it guesses badly, and a rest would keep it so. It may then lose its allowance while awake too.
_EXAMPLES_TO_JUDGE = 4096


def memory_needed(capacity: int, width: int) -> int:
    """Return the most bytes that the drafter takes, with room for this many examples and logits of this width."""
    return table_bytes(capacity) + _MOST_SEQUENCES * _ROWS_OF_A_CONTEXT * width * 4


@dataclass
class _Guesses:
    """One sequence's draft, and the predictions that it was grown from."""

    length: int = 0  # of the sequence at the time
    paths: list[Path] = field(default_factory=list)  # the likeliest first
    chances: list[float] = field(default_factory=list)
    predictions: dict[Path, tuple[Tokens, Scored]] = field(default_factory=dict)


class LearnedDrafter(Drafter):
    label = "learned"

    def __init__(self, knowledge: Knowledge, longest: int | None, *, trees: bool) -> None:
        self.nbytes = memory_needed(knowledge.table.capacity, knowledge.width)
        self._knowledge = knowledge
        self._longest = _LONGEST_DRAFT if longest is None else longest
        self._branches = _BRANCHES if trees else 1
        self._contexts: dict[Sequence, Context] = {}
        self._guesses: dict[Sequence, _Guesses] = {}
        self._balance = _FIRST_BALANCE  # the time that drafts have saved, less what they and learning have cost
        self._resting = False
        self._rows_are_cheap = True
        self._sequences = 1  # in the latest step; the next three are for the step under way
        self._drafted = 0
        self._accepted = 0
        self._own_seconds = 0.0

    @property
    def reads_logits(self) -> bool:
        return self._rows_are_cheap and not self._resting

    def start(self, costs: CostModel) -> None:
        self._costs = costs

    def chances(self, sequence: Sequence) -> list[float]:
        context = self._contexts.get(sequence)
        if not (self.reads_logits and context and context.is_current):
            return []
        if sequence not in self._guesses or self._guesses[sequence].length != len(sequence.tokens):
            with self._timed():
                self._guesses[sequence] = self._grow(context, len(sequence.tokens))
        return self._guesses[sequence].chances

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        return {sequence: Draft.tree(self._guesses[sequence].paths[:length]) for sequence, length in lengths.items()}

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        self._accepted += accepted

    def learn(self, sequence: Sequence, verdict: Verdict) -> None:
        with self._timed():
            self._train(sequence)
            has_room = sequence in self._contexts or len(self._contexts) < _MOST_SEQUENCES
            if not (has_room and np.isfinite(verdict.logits.max(axis=1)).all()):
                return
            knowledge = self._knowledge
            knowledge.take_stored()
            if sequence not in self._contexts:
                self._contexts[sequence] = Context(sequence, knowledge.table, knowledge.width)
            self._contexts[sequence].read(verdict, knowledge.signatures)

    def end_step(self, sequences: int, build_seconds: float) -> None:
        costs = self._costs
        if self._resting:
            self._balance += _ALLOWANCE
            self._resting = self._balance < _WAKING_BALANCE
        elif self._rows_are_cheap:
            seconds = costs.step_seconds(sequences + self._drafted) + self._own_seconds + build_seconds
            saved = 1 + self._accepted / sequences - seconds / costs.step_seconds(sequences)
            expected = _LOOKUP_GAIN if self._knowledge.table.added >= _EXAMPLES_TO_JUDGE else -_ALLOWANCE
            self._balance = min(self._balance + max(-1.0, saved) - expected, _GREATEST_BALANCE)
            self._resting = self._balance <= 0
        self._rows_are_cheap = sequences <= _MOST_SEQUENCES and costs.least_chance(sequences, sequences) < _DEAREST_ROW
        self._sequences = sequences
        self._drafted = 0
        self._accepted = 0
        self._own_seconds = 0.0

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        self._contexts.pop(sequence, None)
        self._guesses.pop(sequence, None)
        self._knowledge.store_if_due()

    def close(self) -> list[Future[None]]:
        self._knowledge.store()
        return []

    def _grow(self, context: Context, length: int) -> _Guesses:
        """Add the likeliest token of all that could be added, for as long as it is worth a row."""
        guesses = _Guesses(length)
        frontier: list[tuple[float, Path]] = []  # a heap, by minus the chance
        signatures: dict[Path, Floats] = {}  # of the row that has each path

        def extend(path: Path, chance: float) -> None:
            candidates = context.candidates(path, signatures[path[:-1]] if path else context.signature)
            scored = self._knowledge.mixer.score(candidates.features)
            guesses.predictions[path] = (candidates.tokens, scored)
            signatures[path] = candidates.signature
            for index in np.argsort(-scored.chances)[: self._branches]:
                longer = (*path, int(candidates.tokens[index]))
                heapq.heappush(frontier, (-chance * float(scored.chances[index]), longer))

        def least_chance() -> float:
            rows = self._sequences * (1 + len(guesses.paths))
            return self._costs.least_chance(rows, self._sequences * (1 + sum(guesses.chances)))

        extend((), 1.0)
        while frontier and len(guesses.paths) < self._longest and -frontier[0][0] > least_chance():
            negative_chance, path = heapq.heappop(frontier)
            guesses.paths.append(path)
            guesses.chances.append(-negative_chance)
            if -negative_chance * _USUAL_CHANCE > least_chance():
                extend(path, -negative_chance)
        return guesses

    def _train(self, sequence: Sequence) -> None:
        """Train the mixer on each prediction whose path the sequence has taken."""
        guesses = self._guesses.pop(sequence, None)
        following = sequence.tokens[guesses.length :] if guesses else []
        for depth, token in enumerate(following):
            prediction = guesses and guesses.predictions.get(tuple(following[:depth]))
            if prediction:
                tokens, scored = prediction
                self._knowledge.mixer.train(scored, tokens == token)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._own_seconds += time.perf_counter() - started
