"""What the engine needs of a drafter."""

from abc import ABC, abstractmethod
from typing import Any

from warmlm.inference.job import Sequence

_PROBE_AFTER = range(16, 1025)  # steps without a draft; the wait doubles each time that a probe is in vain


class Draft(ABC):
    """A drafter's state for one sequence."""

    @abstractmethod
    def chances(self) -> list[float]:
        """For each token that could be drafted now, the chance that it and all before it are accepted."""

    def verified(self, drafted: int, accepted: int) -> None:  # noqa: B027
        pass

    def follow_prefill(self) -> None:  # noqa: B027
        """The target has computed another chunk of the prompt."""

    def close(self, *, keep: bool) -> None:  # noqa: B027
        pass


class Drafter(ABC):
    mode: str  # as /health gives it

    @abstractmethod
    def open(self, sequence: Sequence) -> Draft: ...

    @abstractmethod
    def propose(self, asks: dict[Any, int]) -> dict[Draft, list[int]]:
        """Up to the asked number of tokens, for drafts that this drafter opened."""

    def fit_cache(self, nbytes: int) -> int:
        """Keeps a cache of its own within that. Returns what it may take."""
        return 0

    def seconds(self, length: int) -> float:
        return 0.0

    def close(self) -> None:  # noqa: B027
        pass


class Record:
    """A costly drafter's recent acceptance and speed. It can only learn these by drafting, so it probes."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._accepted, self._tried = 3.0, 4.0
        self._idle, self._patience = 0, _PROBE_AFTER[0]
        self.pass_seconds = 0.0

    @property
    def in_use(self) -> bool:
        return self._patience == _PROBE_AFTER[0]

    def chances(self) -> list[float]:
        self._idle += 1
        if self._idle > self._patience:
            self.pass_seconds *= 0.99  # in case it was one slow pass that stopped us
            return [1.0, 1.0][: self._longest]
        rate = self._accepted / self._tried
        return [rate**count for count in range(1, self._longest + 1)]

    def verified(self, drafted: int, accepted: int) -> None:
        if self._idle > self._patience:
            self._patience = min(2 * self._patience, _PROBE_AFTER[-1])
        else:
            self._patience = _PROBE_AFTER[0]
        self._idle = 0
        self._accepted = 0.93 * self._accepted + accepted
        self._tried = 0.93 * self._tried + min(drafted, accepted + 1)

    def observe_pass(self, seconds: float) -> None:
        bounded = min(seconds, 2 * self.pass_seconds)
        self.pass_seconds = 0.7 * self.pass_seconds + 0.3 * bounded if self.pass_seconds else seconds
