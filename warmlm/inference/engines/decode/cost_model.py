"""Shares out time. What passes cost is learnt as they run, and sizes prefill chunks and drafts."""

import math
import time
from collections.abc import Callable, Sequence

_CHUNK_SECONDS = 1.0  # the longest that a cancel or a new request waits behind a prefill
_CHUNK_STEPS = 6  # the pause that a prefill may cause a stream, in that stream's usual steps
_MAX_DRAFTED = 64  # tokens in one pass
_WORTHWHILE = 1.04  # a draft's expected gain must beat the estimate's noise
_PREFILL_MARGIN = 0.95
_STALE_STEPS = 200
_KNOTS = 9  # the cost curve has one at each power of two
_PRIOR_ROW_COST = 0.1  # of a one-row step, for each further row


class Pacing:
    def __init__(self, step_seconds: float) -> None:
        """`step_seconds` is a first guess at a one-token pass."""
        self._token_seconds = step_seconds
        # Logarithms: of a one-row step's time, and of how much longer 2 ** index rows take.
        self._base = math.log(step_seconds)
        self._prior = [math.log(1 + _PRIOR_ROW_COST * (2**index - 1)) for index in range(_KNOTS)]
        self._curve = list(self._prior)
        self._steps = 0
        self._tried = [0] * _KNOTS  # the step at which each was last measured

    def step_seconds(self, rows: int) -> float:
        """No pass beats prefill's rate, which tells us what large ones cost before we have tried any."""
        return max(self._on_curve(rows), _PREFILL_MARGIN * rows * self._token_seconds)

    def _on_curve(self, rows: int) -> float:
        index, part = _between_knots(rows)
        return math.exp(self._base + self._curve[index] * (1 - part) + self._curve[index + 1] * part)

    def observe_step(self, rows: int, seconds: float) -> None:
        self._steps += 1
        self.observe_chunk(rows, seconds, full=False)
        # Bounded, since a step that lost its core says little. The first steps are trusted more.
        error = math.log(max(seconds, 1e-6) / self._on_curve(rows))
        error = max(-1.0, min(0.4, error))
        # A larger step's error is mostly the curve's, but the base must follow a growing context without one-row steps.
        self._base += error * (max(0.2, 1 / self._steps) if rows == 1 else 0.04)
        index, part = _between_knots(rows)
        for knot in range(1, _KNOTS):
            share = (1 - part) * (knot == index) + part * (knot == index + 1)
            # A size that looked slow once would never be tried again, if its cost did not drift back.
            self._tried[knot] = self._steps if share else self._tried[knot]
            stale = self._steps - self._tried[knot] > _STALE_STEPS
            drift = 0.002 * min(0, self._prior[knot] - self._curve[knot]) * stale
            self._curve[knot] = max(self._curve[knot - 1], self._curve[knot] + 0.4 * share * error + drift)

    def chunk_tokens(self, decoding: int) -> int:
        seconds = min(_CHUNK_SECONDS, _CHUNK_STEPS * self.step_seconds(decoding)) if decoding else _CHUNK_SECONDS
        return max(2, int(seconds / self._token_seconds))

    def observe_chunk(self, rows: int, seconds: float, *, full: bool) -> None:
        """A chunk that was short for lack of tokens is mostly overhead, and can only be good news."""
        each = max(seconds, 1e-6) / rows
        if each < self._token_seconds:
            self._token_seconds = each
        elif full:
            self._token_seconds = math.sqrt(self._token_seconds * each)

    def draft_lengths(self, chances: Sequence[Sequence[float]], drafting: Callable[[int], float]) -> list[int]:
        """The lengths that give the most tokens a second.

        `chances[s][i]` is the chance that sequence s accepts more than i drafted tokens, and
        `drafting(n)` is the time that it takes to draft n tokens for each.
        """
        lengths = [0] * len(chances)
        best, expected = list(lengths), float(len(chances))
        offers = sorted(((chance, index) for index, each in enumerate(chances) for chance in each), reverse=True)
        best_rate = _WORTHWHILE * expected / self.step_seconds(len(chances)) if offers else 0
        for count, (chance, index) in enumerate(offers[:_MAX_DRAFTED], 1):
            lengths[index] += 1
            expected += chance
            if (rate := expected / (self.step_seconds(len(chances) + count) + drafting(max(lengths)))) > best_rate:
                best, best_rate = list(lengths), rate
        return best


class TimeShare:
    """Gives side work, which comes in slices, as much time as the main work takes while there is both."""

    def __init__(self) -> None:
        self._credit = 0.0  # seconds

    def run(self, main: Callable[[], bool], side: Callable[[], bool]) -> bool:
        """Each says whether it had work, and so does this."""
        started = time.perf_counter()
        if not main():
            self._credit = 0.0
            return side()
        self._credit += time.perf_counter() - started
        while self._credit > 0:
            started = time.perf_counter()
            worked = side()
            self._credit = self._credit - (time.perf_counter() - started) if worked else 0.0
        return True


def _between_knots(rows: int) -> tuple[int, float]:
    place = math.log2(rows)
    index = min(int(place), _KNOTS - 2)
    return index, place - index
