"""The model's own log-probabilities of tokens, before any sampling parameter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from warmlm.inference.events import Logprob
from warmlm.inference.sampling.selection import Tensor, refuse_if_not_finite, top_indices

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_SCORED_BYTES = 16 * 2**20  # of float32 logits in one pass


def scored_rows(width: int) -> int:
    """Return how many prompt tokens one pass may score, so that their logits stay small for any vocabulary."""
    return max(1, _SCORED_BYTES // (4 * width))


@dataclass(frozen=True)
class Scores:
    """For each row of logits, a given token and then the likeliest ones, with their log-probabilities."""

    tokens: Tensor
    values: Tensor

    @classmethod
    def of(cls, xp: ModuleType, logits: Tensor, token: Tensor, top: int) -> "Scores":
        """Score one token by one row of logits."""
        return cls.of_rows(xp, logits[None], xp.array(token).reshape(1), top)

    @classmethod
    def of_rows(cls, xp: ModuleType, logits: Tensor, tokens: Sequence[int] | Tensor, top: int) -> "Scores":
        """Score each of `tokens` by its row of `logits`. Rows past the last token are ignored."""
        if not len(tokens):
            return cls(xp.zeros((0, 1), xp.int32), xp.zeros((0, 1), xp.float32))
        if xp is np and len(tokens) > 1:  # a row at a time, since the intermediate values are as large as the logits
            rows = [cls.of(xp, row, token, top) for row, token in zip(logits, tokens, strict=False)]
            return cls(np.concatenate([row.tokens for row in rows]), np.concatenate([row.values for row in rows]))
        logits = logits[: len(tokens)].astype(xp.float32)
        with np.errstate(invalid="ignore"):  # `read_all` reports a NaN
            shifted = logits - xp.max(logits, axis=1, keepdims=True)
        scored = xp.array(tokens).astype(xp.int32)[:, None]
        if top:
            likeliest = top_indices(xp, shifted, min(top, logits.shape[1]))
            scored = xp.concatenate([scored, likeliest.astype(xp.int32)], axis=1)
        normalizer = xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))
        return cls(scored, xp.take_along_axis(shifted, scored, axis=1) - normalizer)

    @property
    def arrays(self) -> list[Tensor]:
        """Return what must be evaluated before the scores are read."""
        return [self.tokens, self.values]

    def read(self, row: int = 0, top: int | None = None) -> Logprob:
        """Return one row's scores, with at most `top` of the likeliest tokens."""
        (token, value), *likeliest = self._pairs[row]
        if math.isnan(value):
            refuse_if_not_finite(value)
        ranked = sorted(likeliest, key=lambda pair: (-pair[1], pair[0]))
        return Logprob(token, value, tuple(ranked[:top]))

    def read_all(self) -> list[Logprob]:
        return [self.read(row) for row in range(len(self.tokens))]

    @cached_property
    def _pairs(self) -> list[list[tuple[int, float]]]:
        values = np.maximum(np.asarray(self.values), _LOWEST_LOGPROB).tolist()
        return [list(zip(*row, strict=True)) for row in zip(self.tokens.tolist(), values, strict=True)]
