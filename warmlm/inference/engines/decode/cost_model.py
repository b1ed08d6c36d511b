"""Learns what forward passes cost as they run, and sizes prefill chunks and drafts by that."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

_CHUNK_SECONDS = 1.0  # the longest that a cancel or a new request waits behind a prefill
_BACKGROUND_STEPS = 2  # the longest that a new request waits behind an idle prefill, in decoding steps
_CHUNK_STEPS = 6  # the pause that a prefill may cause a stream, in that stream's usual steps
_LEAST_CPU_CHUNK = 2
_LEAST_LARGE_CHUNK = 256  # fewer rows don't fill a GPU, or repay reading every expert from disk
_LARGE_PASS_ROWS = 16
_MAX_DRAFTED = 64  # tokens in one pass
_LEAST_CHANCE = 0.03  # for a drafted token to be worth its sampling and its place in the table
_WORTHWHILE = 1.04  # a draft's expected gain must beat the estimate's noise
# Only a pass without drafts shows what they save. So after this many with them, one that promises little is left out.
_PLAIN_EVERY = 32
_WORTH_SKIPPING_PLAIN = 1.2


class CostModel:
    """`step_seconds` is a first guess at a pass over one token, and `max_rows` the most that a chunk may have."""

    def __init__(self, step_seconds: float, max_rows: int, *, large_chunks: bool = False) -> None:
        self._max_rows = max_rows
        self._large_chunks = large_chunks
        self._prefill = _PrefillLine(step_seconds)
        self._decode = _DecodeCurve(step_seconds)
        self._verifying = _Surcharge()
        self._least_row_seconds = step_seconds
        self._drafted_passes = 0  # in a row

    def observe_prefill(self, rows: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        self._prefill.observe(rows, seconds)
        self._observe_row_cost(seconds / rows, is_large=rows >= _LARGE_PASS_ROWS)

    def observe_decode(self, rows: int, seconds: float, *, drafted: bool = False) -> None:
        seconds = max(seconds, 1e-6)
        self._drafted_passes = self._drafted_passes + 1 if drafted else 0
        if not drafted:
            self._verifying.fade()
        elif self._verifying.observe(seconds, expected=self.step_seconds(rows)):
            return
        self._observe_row_cost(seconds / rows, is_large=False)
        self._decode.observe(rows, seconds)

    def step_seconds(self, rows: int) -> float:
        # No pass is quicker for each row than prefill, so prefill's rate bounds the sizes that have not been tried.
        return max(self._decode.seconds(rows), 0.95 * rows * self._least_row_seconds)

    def chunk_tokens(self, decoding: int, *, background: bool = False) -> int:
        """Return how many prompt tokens the next pass should take, beside this many decoding sequences."""
        if decoding:
            seconds = min(_CHUNK_SECONDS, _CHUNK_STEPS * self.step_seconds(decoding))
        elif background:
            return min(self._max_rows, self._background_rows())
        elif self._large_chunks:
            return self._max_rows
        else:
            seconds = _CHUNK_SECONDS
        least = _LEAST_LARGE_CHUNK if self._large_chunks else _LEAST_CPU_CHUNK
        return min(self._max_rows, max(least, self._prefill.rows_within(seconds)))

    def _background_rows(self) -> int:
        least = _LEAST_LARGE_CHUNK if self._large_chunks else _LARGE_PASS_ROWS
        return max(least, self._prefill.rows_within(_BACKGROUND_STEPS * self.step_seconds(1)))

    def draft_lengths(self, chances: Sequence[Sequence[float]], drafting: Callable[[int], float]) -> list[int]:
        """Return the draft lengths that give the most tokens a second.

        `chances[s][i]` is the chance that sequence s accepts its drafted token i, and
        `drafting(n)` is the time that it takes to draft n tokens for each.
        """
        sequences = len(chances)
        lengths = [0] * sequences
        offers = sorted(((chance, index) for index, each in enumerate(chances) for chance in each), reverse=True)
        if not offers:
            return lengths
        expected_tokens = float(sequences)
        best_lengths = list(lengths)
        margin = _WORTHWHILE if self._drafted_passes < _PLAIN_EVERY else _WORTH_SKIPPING_PLAIN
        best_rate = margin * expected_tokens / self.step_seconds(sequences)
        for drafted, (chance, index) in enumerate(offers[:_MAX_DRAFTED], 1):
            lengths[index] += 1
            expected_tokens += chance
            seconds = self.step_seconds(sequences + drafted) + self._verifying.seconds + drafting(max(lengths))
            if expected_tokens / seconds > best_rate:
                best_lengths = list(lengths)
                best_rate = expected_tokens / seconds
        return best_lengths

    def best_rate(self, chances: Sequence[float], drafting: Callable[[int], float]) -> float:
        """Return the tokens a second that one sequence alone would get from the best length of this draft."""
        expected = enumerate(accumulate(chances), 1)
        return max((1 + tokens) / (self.step_seconds(1 + length) + drafting(length)) for length, tokens in expected)

    def least_chance(self, rows: int, expected_tokens: float) -> float:
        """Return the chance that a drafted token needs, to be worth adding to such a pass."""
        return max(_LEAST_CHANCE, expected_tokens * self.row_seconds(rows) / self.step_seconds(rows))

    def row_seconds(self, rows: int) -> float:
        """Return what one more row adds to a pass. One that begins a kernel's tile shares its cost with the next."""
        seconds = self.step_seconds(rows)
        return min((self.step_seconds(rows + more) - seconds) / more for more in (1, 2))

    def _observe_row_cost(self, seconds: float, *, is_large: bool) -> None:
        """Track the cost of a token. A short pass is mostly overhead, so it may lower that but never raise it."""
        if seconds < self._least_row_seconds:
            self._least_row_seconds = seconds
        elif is_large:
            self._least_row_seconds = math.sqrt(self._least_row_seconds * seconds)


class _PrefillLine:
    """A prefill pass's time as `fixed + per_row * rows`, fitted to the latest passes.

    Latent attention has a large fixed term, since each pass of several tokens expands the whole KV cache.
    Without that term, every slow pass would call for a smaller chunk, which would be no quicker.
    """

    _DECAY = 0.6  # the weight of a pass, against the one after it
    _REGULARISATION = 0.01  # pulls the fixed term to 0 while the passes are too alike in size to show one
    _USEFUL_SHARE = 3  # a chunk's rows take at least this many times the fixed term
    _GROWTH = 1.5

    def __init__(self, step_seconds: float) -> None:
        self.fixed = 0.0
        self.per_row = step_seconds
        self._passes: deque[tuple[int, float]] = deque(maxlen=12)

    def rows_within(self, seconds: float) -> int:
        """Return the rows that fit in this time, or more if the fixed term would otherwise take too much of it."""
        in_time = (seconds - self.fixed) / self.per_row
        worthwhile = self._USEFUL_SHARE * self.fixed / self.per_row
        # Chunks overrun their time only step by step, since noise can look like a fixed term.
        largest = max((rows for rows, _ in self._passes), default=0)
        return int(max(in_time, min(worthwhile, self._GROWTH * largest + 1)))

    def observe(self, rows: int, seconds: float) -> None:
        self._passes.append((rows, seconds))
        # Least squares on the relative error, in which a pass is the point (1 / seconds, rows / seconds).
        sum_aa = self._REGULARISATION / seconds**2
        sum_ab = 0.0
        sum_bb = 0.0
        sum_a = 0.0
        sum_b = 0.0
        for age, (count, taken) in enumerate(reversed(self._passes)):
            weight = self._DECAY**age
            a = 1 / taken
            b = count / taken
            sum_aa += weight * a * a
            sum_ab += weight * a * b
            sum_bb += weight * b * b
            sum_a += weight * a
            sum_b += weight * b
        fixed = (sum_a * sum_bb - sum_b * sum_ab) / (sum_aa * sum_bb - sum_ab**2)
        self.fixed = min(max(0.0, fixed), 0.9 * min(taken for _, taken in self._passes))
        self.per_row = (sum_b - self.fixed * sum_ab) / sum_bb


class _DecodeCurve:
    """A decoding pass's time by its rows: a base for one row, times a curve through some knots.

    Both are kept as logarithms. The knots are close at first, since kernels take rows a few at a time.
    """

    _KNOTS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64, 128, 256)
    _PRIOR_ROW_COST = 0.1  # of a one-row pass, for each further row
    # The steps for which a knot's measurements hold. One or two passes may have been a fluke, so it grows with each.
    _FIRST_PATIENCE = 8
    _MOST_PATIENCE = 200
    _DRIFT = 0.4  # of the way back to the prior, in as many steps again
    _ONE_ROW_GAIN = 0.1
    _CLOSE = 0.1  # a measurement with a larger error leaves its knot almost as uncertain as it was
    _LEAST_GAIN = 0.04  # the share of a pass's error that goes to a knot that is well measured

    def __init__(self, step_seconds: float) -> None:
        self._base = math.log(step_seconds)
        self._prior = [math.log(1 + self._PRIOR_ROW_COST * (rows - 1)) for rows in self._KNOTS]
        self._curve = list(self._prior)
        self._steps = 0
        self._measured_at = [0] * len(self._KNOTS)
        self._measurements = [0.0] * len(self._KNOTS)
        self._patience = [self._FIRST_PATIENCE] * len(self._KNOTS)

    def seconds(self, rows: int) -> float:
        knot, part = self._between_knots(rows)
        return math.exp(self._base + self._curve[knot] * (1 - part) + self._curve[knot + 1] * part)

    def observe(self, rows: int, seconds: float) -> None:
        self._steps += 1
        # The error is bounded, since a pass that the system interrupted says little about the cost.
        error = max(-1.0, min(0.4, math.log(seconds / self.seconds(rows))))
        below, part = self._between_knots(rows)
        shares = {below: 1 - part, below + 1: part}
        # The error is the curve's while it has few measurements, and then mostly the base's: the context grows.
        is_known = rows == 1 or self._measurements[below + round(part)] > 4
        self._base += error * (max(0.2, 1 / self._steps) if is_known else 0.04)
        # The first knot stays at 0. So what it would gain, the base gains and the other measured knots lose.
        shift = self._ONE_ROW_GAIN * error if rows == 1 else 0.0
        self._base += shift
        for knot in range(1, len(self._KNOTS)):
            change = -shift if self._measurements[knot] else 0.0
            if shares.get(knot):
                self._measured_at[knot] = self._steps
                self._patience[knot] = min(self._patience[knot] + self._FIRST_PATIENCE, self._MOST_PATIENCE)
                self._measurements[knot] += shares[knot] * (1 if abs(error) < self._CLOSE else 0.1)
                change = max(self._LEAST_GAIN, 1 / (1.5 + self._measurements[knot])) * shares[knot] * error
            elif self._steps - self._measured_at[knot] > self._patience[knot]:
                # A size that looked slow once would never be tried again, if its cost did not drift back.
                self._measurements[knot] = 0
                change = self._DRIFT / self._patience[knot] * min(0, self._prior[knot] - self._curve[knot])
            self._curve[knot] += change
        self._fill_gaps()

    def _fill_gaps(self) -> None:
        """Put the knots that lack measurements on a line between those that have some, and let no knot fall."""
        measured = [0, *(knot for knot, count in enumerate(self._measurements) if count)]
        for low, high in pairwise(measured):
            for knot in range(low + 1, high):
                part = (self._KNOTS[knot] - self._KNOTS[low]) / (self._KNOTS[high] - self._KNOTS[low])
                self._curve[knot] = math.log(
                    (1 - part) * math.exp(self._curve[low]) + part * math.exp(self._curve[high])
                )
        self._curve = list(accumulate(self._curve, max))

    def _between_knots(self, rows: int) -> tuple[int, float]:
        knot = min(bisect_right(self._KNOTS, rows), len(self._KNOTS) - 1) - 1
        low, high = self._KNOTS[knot : knot + 2]
        return knot, math.log(rows / low) / math.log(high / low)


class _Surcharge:
    """What verifying any draft costs beyond its rows. It is 0 but for models whose passes have a large fixed term."""

    _FADING = 0.998  # at each pass without a draft, so that drafting is tried again in the end

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_excess = 0.0

    def observe(self, seconds: float, expected: float) -> bool:
        """Return True if the pass took far longer than its rows explain. Two such passes in a row raise the cost."""
        excess = seconds - expected if seconds > 2 * expected else 0.0
        self.seconds = min(excess, self._last_excess)
        self._last_excess = excess
        return excess > 0

    def fade(self) -> None:
        self.seconds *= self._FADING
