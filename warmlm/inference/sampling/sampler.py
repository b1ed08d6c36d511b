"""Chooses tokens from logits. The same code runs on the host with numpy, and lazily on a GPU with MLX."""

import hashlib
import math
import secrets
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from warmlm.inference.events import Logprob
from warmlm.inference.request import Sampling

if TYPE_CHECKING:
    from warmlm.inference.sampling.grammar import Constraint

_GREEDY_BELOW = 1e-5  # temperatures that would overflow, and that leave no choice anyway
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_BLOCK = 256


class Sampler:
    """One choice's sampler. `xp` is the module of the logits' type: numpy or mlx.core."""

    def __init__(
        self,
        xp: Any,
        sampling: Sampling,
        choice: int,
        prompt: list[int],
        width: int,
        constraint: "Constraint | None" = None,
    ) -> None:
        self._xp, self._sampling = xp, sampling
        self._key = f"{secrets.randbits(64) if sampling.seed is None else sampling.seed} {choice}"
        self._position = 0
        self.constraint = constraint
        self.forced: deque[int] = deque()  # the next tokens, whatever the logits say
        self._bias = self._counts = None
        if sampling.logit_bias:
            bias = np.zeros(width, np.float32)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            self._bias = xp.array(bias)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            self._counts = np.zeros(width, np.float32)
            self._in_prompt = xp.array(np.bincount(prompt, minlength=width)[:width] > 0)
            self._ids = xp.arange(width)
        self._recent = deque(prompt, maxlen=sampling.repetition_context_size)

    def accept(self, token: int) -> None:
        self._position += 1
        if self.forced:
            self.forced.popleft()
        if self.constraint:
            self.constraint.accept(token)
        if self._counts is not None:
            self._counts[token] += 1
            self._recent.append(token)

    def draw(self, logits: Any, unsettled: list[Any], label: str | None = None) -> Any:
        """The token that follows those accepted and then `unsettled`: drafts, or a token still being computed.

        A model that does not write in order gives each draw a `label`, in place of its position.
        """
        xp, sampling = self._xp, self._sampling
        if self.forced:
            return xp.array(self.forced[0])
        if self._bias is not None:
            logits = logits + self._bias
        if self._counts is not None:
            logits = self._penalise(logits, unsettled)
        if self.constraint:
            logits = xp.where(xp.array(self.constraint.allowed(unsettled)), logits, -math.inf)
        if sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1:
            return xp.argmax(logits)
        logits = logits.astype(xp.float32)
        weights = self._truncate(xp.exp((logits - xp.max(logits)) / sampling.temperature))
        # In two stages: one running sum over a whole vocabulary would swallow its smallest weights.
        blocks = xp.pad(weights, (0, -weights.size % _BLOCK)).reshape(-1, _BLOCK)
        outer, inner = self.uniforms(label or self._position + len(unsettled))
        block = _pick(xp, xp.sum(blocks, axis=1), outer)
        return block * _BLOCK + _pick(xp, blocks[block], inner)

    def uniforms(self, position: int | str) -> tuple[float, float]:
        """A function of seed, choice and position alone, so drafts and batches can't change the answer."""
        digest = hashlib.blake2b(f"{self._key} {position}".encode(), digest_size=6).digest()
        return int.from_bytes(digest[:3]) // 4 / 2**22, int.from_bytes(digest[3:]) // 4 / 2**22

    def _penalise(self, logits: Any, unsettled: list[Any]) -> Any:
        xp, sampling = self._xp, self._sampling
        counts = xp.array(self._counts)
        for token in unsettled:
            counts = counts + (self._ids == token)
        logits, used = logits.astype(xp.float32), counts > 0
        if (penalty := sampling.repetition_penalty) != 1:
            logits = xp.where(
                self._repeated(used, unsettled), xp.where(logits > 0, logits / penalty, logits * penalty), logits
            )
        return logits - counts * sampling.frequency_penalty - used.astype(xp.float32) * sampling.presence_penalty

    def _repeated(self, in_reply: Any, unsettled: list[Any]) -> Any:
        if not (size := self._sampling.repetition_context_size):
            return in_reply | self._in_prompt
        settled = list(self._recent)[max(0, len(self._recent) + len(unsettled) - size) :]
        repeated = self._xp.array(np.bincount(np.array(settled, int), minlength=self._ids.size) > 0)
        for token in unsettled[-size:]:
            repeated = repeated | (self._ids == token)
        return repeated

    def _truncate(self, weights: Any) -> Any:
        """Applies top-k, top-p and min-p, in that order, to weights of which the largest is 1. Ties stay in."""
        xp, sampling = self._xp, self._sampling
        floor = sampling.min_p
        if sampling.top_k or sampling.top_p < 1:
            best = xp.sort(weights)[::-1][: min(sampling.top_k, weights.size) or None]
            last = best.size - 1
            if sampling.top_p < 1:
                running = xp.cumsum(best)
                last = xp.argmax(running >= running[-1] * sampling.top_p)
            floor = xp.maximum(best[last], floor)
        elif not floor:
            return weights
        return weights * (weights >= floor)


def _pick(xp: Any, weights: Any, uniform: float) -> Any:
    running = xp.cumsum(weights)
    return xp.argmax((running > running[-1] * uniform) & (weights > 0))


@dataclass(frozen=True)
class Scores:
    """The model's own log-probabilities, before any sampling parameter, of a token and of the likeliest ones."""

    tokens: Any
    values: Any

    @classmethod
    def of(cls, xp: Any, logits: Any, token: Any, top: int) -> "Scores":
        shifted = logits.astype(xp.float32) - xp.max(logits)
        tokens = xp.array(token).reshape(1).astype(xp.int32)
        if top := min(top, logits.size):
            tokens = xp.concatenate([tokens, xp.argpartition(-shifted, top - 1)[:top].astype(xp.int32)])
        return cls(tokens, shifted[tokens] - xp.log(xp.sum(xp.exp(shifted))))

    def read(self) -> Logprob:
        (token, value), *top = zip(self.tokens.tolist(), _finite(self.values.tolist()), strict=True)
        return Logprob(token, value, tuple(sorted(top, key=lambda pair: (-pair[1], pair[0]))))


def _finite(values: Iterable[float]) -> list[float]:
    return [max(value, _LOWEST_LOGPROB) if math.isfinite(value) else _LOWEST_LOGPROB for value in values]
