"""Counts and times of the requests that have ended. It holds no text of theirs."""

import threading
import time
from bisect import bisect_left
from collections import Counter, deque
from copy import deepcopy
from dataclasses import dataclass, field

from warmlm.inference.events import Usage

OUTCOMES = ("done", "cancelled", "failed")
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)  # seconds
_RECENT = 32


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))  # the last is past every bucket
    total: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.total += seconds


@dataclass(frozen=True)
class Ended:
    timestamp: float
    outcome: str
    seconds: float  # from its arrival
    usage: Usage


@dataclass
class Totals:
    outcomes: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)  # by the name of the field of `Usage`, or "embedded"
    generating_seconds: float = 0.0
    recent: deque[Ended] = field(default_factory=lambda: deque(maxlen=_RECENT))  # that generate
    request: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    token: Histogram = field(default_factory=Histogram)  # each request's mean time between tokens


class Metrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = Totals()
        self.generated = 0  # tokens, as they come

    def record(self, outcome: str, usage: Usage, seconds: float, *, embeds: bool) -> None:
        with self._lock:
            totals = self._totals
            totals.outcomes[outcome] += 1
            totals.request.add(seconds)
            if embeds:
                totals.tokens["embedded"] += usage.prompt_tokens * (outcome == "done")
                return
            counted = ("prompt_tokens", "cached_tokens", "completion_tokens", "drafted", "accepted")
            totals.tokens.update({name: getattr(usage, name) for name in counted})
            totals.recent.append(Ended(time.time(), outcome, seconds, usage))
            if usage.completion_tokens:
                totals.generating_seconds += seconds
                totals.first_token.add(usage.first_token_ms / 1000)
            if usage.decode_tps:
                totals.token.add(1 / usage.decode_tps)

    def read(self) -> Totals:
        with self._lock:
            return deepcopy(self._totals)
