"""What the engine needs of a drafter."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.draft import Draft

_FIRST_PROBE = 16  # steps without a draft; the wait doubles each time that a trial draft is not worth its time
_LAST_PROBE = 1024
_MEMORY = 0.96  # the weight of a draft, against the one after it


@dataclass(frozen=True)
class Verdict:
    """What a pass has shown of one sequence, whose new tokens are appended by now."""

    draft: Draft  # which may be empty
    logits: NDArray[np.float32]  # for each row of the draft
    rows: list[int]  # those that were sampled from, each of which gave one token


@dataclass(frozen=True)
class IdleTime:
    spare_bytes: int  # of memory, beside what a sequence as long as the context needs
    serve_clients: Callable[[], None]  # slow work calls this often, since requests may have come meanwhile


class Drafter:
    """The base class drafts nothing. A subclass overrides `chances`, `propose`, and whatever else it needs."""

    label = "baseline"  # as /health gives it
    is_rough = False  # whether its chances count for little beside those of a drafter that reads logits
    nbytes = 0  # the most memory that it takes, beside any weights and KV

    @property
    def reads_logits(self) -> bool:
        """Whether `learn` must follow each pass. The next pass is then not built ahead."""
        return False

    def start(self, costs: CostModel) -> None:
        """Note the engine's measure of what passes cost."""

    def open(self, sequence: Sequence) -> None:
        """Start to follow a sequence, which has just got its KV cache."""

    def follow_prefill(self, sequence: Sequence) -> None:
        """Note that the target model has computed another chunk of the sequence's prompt."""

    def chances(self, sequence: Sequence) -> list[float]:
        """For each token that could be drafted now, return the chance that it is accepted. The likeliest is first."""
        return []

    def seconds(self, length: int) -> float:
        """Return the time that it takes to draft this many tokens."""
        return 0.0

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        """Draft up to the given number of tokens for each sequence."""
        return {}

    def verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Note how much of the sequence's draft was right."""

    def learn(self, sequence: Sequence, verdict: Verdict) -> None:
        """Read a pass's logits."""

    def end_step(self, sequences: int, build_seconds: float) -> None:
        """Note a pass that decoded this many sequences. Building the next pass ahead would hide `build_seconds`."""

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        """Forget a sequence that has finished or is preempted. With `keep`, work on it is worth caching."""

    def use_idle_time(self, idle: IdleTime) -> bool:
        """Do what had to wait until no reply was under way. Return False if there was nothing."""
        return False

    def close(self) -> list[Future[None]]:
        """Store what is worth keeping, while the target's prefix cache is open. Return any other writes to wait for."""
        return []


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

    @property
    def rate(self) -> float:
        """The chance that a token is accepted, if those before it were."""
        return self._accepted / self._tried

    def chances(self) -> list[float]:
        self._idle_steps += 1
        if self._idle_steps > self._patience:
            self.pass_seconds *= 0.99  # in case it was one slow pass that stopped the drafting
            return [1.0, 1.0][: self._longest]
        return [self.rate**count for count in range(1, self._longest + 1)]

    def verified(self, drafted: int, accepted: int) -> None:
        was_probe = self._idle_steps > self._patience
        self._patience = min(2 * self._patience, _LAST_PROBE) if was_probe else _FIRST_PROBE
        self._idle_steps = 0
        self._accepted = _MEMORY * self._accepted + accepted
        self._tried = _MEMORY * self._tried + min(drafted, accepted + 1)

    def observe_pass(self, seconds: float) -> None:
        if not self.pass_seconds:
            self.pass_seconds = seconds
            return
        bounded = min(seconds, 2 * self.pass_seconds)
        self.pass_seconds = 0.7 * self.pass_seconds + 0.3 * bounded
