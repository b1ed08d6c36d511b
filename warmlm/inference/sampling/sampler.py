"""One choice's sampling state: its seed, penalties, logit bias and grammar.

The same code runs on the host with numpy, and lazily on a GPU with MLX. `xp` is whichever module the logits are of.
"""

import hashlib
import math
import secrets
from collections import deque
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmlm.inference.request import Sampling
from warmlm.inference.sampling.selection import NoiseKey, Tensor, pick_tokens, refuse_if_not_finite

if TYPE_CHECKING:
    from warmlm.inference.sampling.grammar import Constraint


class Sampler:
    """Adjusts one choice's logits, and supplies its randomness."""

    def __init__(
        self,
        xp: ModuleType,
        sampling: Sampling,
        choice: int,
        prompt: list[int],
        width: int,
        constraint: "Constraint | None" = None,
    ) -> None:
        self.sampling = sampling
        self.constraint = constraint
        self.position = 0  # how many tokens have been accepted
        self.forced: deque[int] = deque()  # the next tokens, whatever the logits say
        self._xp = xp
        self._key = f"{secrets.randbits(64) if sampling.seed is None else sampling.seed} {choice}"
        self._bias = None
        if sampling.logit_bias:
            bias = np.zeros(width, np.float32)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            self._bias = xp.array(bias)
        self._penalties = _Penalties(xp, sampling, prompt, width) if sampling.penalizes else None

    def accept(self, token: int) -> None:
        """Note the reply's next token."""
        self.position += 1
        if self.forced:
            self.forced.popleft()
        if self.constraint:
            self.constraint.accept(token)
        if self._penalties:
            self._penalties.count(token)

    def adjust(self, logits: Tensor, unsettled: Sequence[Tensor]) -> Tensor:
        """Return the logits with bias, penalties and grammar applied, or `logits` itself if there are none.

        They are for the token after those accepted and then `unsettled`: drafts, or a token still being computed.
        """
        xp = self._xp
        if self.forced:
            only_forced = np.full(logits.shape, -math.inf, np.float32)
            only_forced[..., self.forced[0]] = 0
            return xp.array(only_forced)
        if self._bias is not None:
            logits = logits + self._bias
        if self._penalties:
            logits = self._penalties.apply(logits, unsettled)
        if self.constraint:
            logits = xp.where(xp.array(self.constraint.allowed(list(unsettled))), logits, -math.inf)
        return logits

    def draw(self, logits: Tensor, unsettled: Sequence[Tensor], label: str | None = None) -> Tensor:
        """Return one token for one row of logits. Diffusion has no positions in order, so it gives a `label`."""
        if self._xp is np:
            refuse_if_not_finite(float(logits.max()))
        key = self.noise_key(label or self.position + len(unsettled))
        return pick_tokens(self._xp, self.adjust(logits, unsettled)[None], [self.sampling], [key])[0]

    def guess(self, logits: NDArray[np.float32], ahead: int) -> int:
        """Return the token that a draft model's logits give, with the noise of `ahead` places after the next."""
        return int(pick_tokens(np, logits[None], [self.sampling], [self.noise_key(self.position + ahead)])[0])

    def noise_key(self, position: int | str) -> NoiseKey:
        """Return a key that depends on seed, choice and position alone, and not on drafts or batches."""
        digest = hashlib.blake2b(f"{self._key} {position}".encode(), digest_size=8).digest()
        return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


class _Penalties:
    """The repetition penalty counts a window over the prompt and the reply.

    The presence and frequency penalties count the whole reply, or the same window if `shared_window` is set.
    """

    def __init__(self, xp: ModuleType, sampling: Sampling, prompt: list[int], width: int) -> None:
        self._xp = xp
        self._sampling = sampling
        self._reply_counts = np.zeros(width, np.float32)
        self._prompt_counts = xp.array(np.bincount(prompt, minlength=width)[:width].astype(np.float32))
        self._ids = xp.arange(width)
        self._recent = deque(prompt, maxlen=sampling.repetition_context_size)

    def count(self, token: int) -> None:
        self._reply_counts[token] += 1
        self._recent.append(token)

    def apply(self, logits: Tensor, unsettled: Sequence[Tensor]) -> Tensor:
        xp = self._xp
        sampling = self._sampling
        counts = self._with(self._reply_counts, unsettled)
        logits = logits.astype(xp.float32)
        penalty = sampling.repetition_penalty
        if penalty != 1 or sampling.shared_window:
            in_window = self._window_counts(counts, unsettled)
            penalized = xp.where(logits > 0, logits / penalty, logits * penalty)
            logits = xp.where(in_window > 0, penalized, logits)
            counts = in_window if sampling.shared_window else counts
        is_present = (counts > 0).astype(xp.float32)
        return logits - counts * sampling.frequency_penalty - is_present * sampling.presence_penalty

    def _window_counts(self, reply_counts: Tensor, unsettled: Sequence[Tensor]) -> Tensor:
        size = self._sampling.repetition_context_size
        if not size:
            return reply_counts + self._prompt_counts
        settled = list(self._recent)[max(0, len(self._recent) + len(unsettled) - size) :]
        counts = np.bincount(np.array(settled, int), minlength=self._ids.size).astype(np.float32)
        return self._with(counts, unsettled[-size:])

    def _with(self, counts: NDArray[np.float32], tokens: Sequence[Tensor]) -> Tensor:
        """Return the counts, with more tokens counted."""
        total = self._xp.array(counts)
        for token in tokens:
            total = total + (self._ids == token)
        return total
