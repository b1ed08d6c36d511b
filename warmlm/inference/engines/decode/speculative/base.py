"""What the engine needs of a drafter."""

from collections.abc import Mapping

from warmlm.inference.engines.decode.sequence import Sequence

_FIRST_PROBE = 16  # steps without a draft; the wait doubles each time that a trial draft is not worth its time
_LAST_PROBE = 1024


class Drafter:
    """The base class drafts nothing. A subclass overrides `chances`, `propose`, and whatever else it needs."""

    label = "baseline"  # as /health gives it

    def open(self, sequence: Sequence) -> None:
        """Start to follow a sequence, which has just got its KV cache."""

    def follow_prefill(self, sequence: Sequence) -> None:
        """Note that the target model has computed another chunk of the sequence's prompt."""

    def chances(self, sequence: Sequence) -> list[float]:
        """For each token that could be drafted now, return the chance that it and all before it are accepted."""
        return []

    def seconds(self, length: int) -> float:
        """Return the time that it takes to draft this many tokens."""
        return 0.0

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Draft up to the given number of tokens for each sequence."""
        return {}

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Note how much of the sequence's draft was right."""

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        """Forget a sequence that has finished or is preempted. With `keep`, work on it is worth caching."""


class TrackRecord:
    """A costly drafter's recent acceptance rate and speed. When it is unused, it drafts now and then to probe."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._accepted = 3.0
        self._tried = 4.0
        self._idle_steps = 0
        self._patience = _FIRST_PROBE
        self.pass_seconds = 0.0

    @property
    def in_use(self) -> bool:
        """Whether the drafter has lately been chosen on its merits, and not only probed."""
        return self._patience == _FIRST_PROBE

    def chances(self) -> list[float]:
        self._idle_steps += 1
        if self._idle_steps > self._patience:
            self.pass_seconds *= 0.99  # in case it was one slow pass that stopped the drafting
            return [1.0, 1.0][: self._longest]
        rate = self._accepted / self._tried
        return [rate**count for count in range(1, self._longest + 1)]

    def verified(self, drafted: int, accepted: int) -> None:
        was_probe = self._idle_steps > self._patience
        self._patience = min(2 * self._patience, _LAST_PROBE) if was_probe else _FIRST_PROBE
        self._idle_steps = 0
        self._accepted = 0.93 * self._accepted + accepted
        self._tried = 0.93 * self._tried + min(drafted, accepted + 1)

    def observe_pass(self, seconds: float) -> None:
        if not self.pass_seconds:
            self.pass_seconds = seconds
            return
        bounded = min(seconds, 2 * self.pass_seconds)
        self.pass_seconds = 0.7 * self.pass_seconds + 0.3 * bounded
