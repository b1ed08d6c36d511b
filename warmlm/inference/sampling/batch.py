"""Samples all the rows of a forward pass. On a GPU they make one graph, whatever their number."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from warmlm.inference.events import Logprob
from warmlm.inference.kv.arrays import Part, join
from warmlm.inference.sampling.sampler import Sampler
from warmlm.inference.sampling.scores import Scores
from warmlm.inference.sampling.selection import Tensor, pick_tokens, refuse_if_not_finite


@dataclass(frozen=True)
class Draw:
    """A request for one token."""

    sampler: Sampler
    logits: Tensor  # [width] or [1, width]
    unsettled: Sequence[Tensor] = ()  # earlier tokens that the sampler has not accepted yet, such as a draft
    top_logprobs: int | None = None  # None for no log-probabilities at all


@dataclass(frozen=True)
class _Outputs:
    """What is computed for all of a batch's rows."""

    tokens: Tensor
    largest_logits: Tensor
    scores: Scores | None

    @cached_property
    def on_host(self) -> list[tuple[int, float]]:
        return list(zip(self.tokens.tolist(), self.largest_logits.tolist(), strict=True))


@dataclass(frozen=True)
class Sample:
    """A token that may still be being computed."""

    token: Tensor  # of shape [1], ready to be the next pass's input
    _outputs: _Outputs
    _row: int
    _top_logprobs: int | None

    @property
    def arrays(self) -> list[Tensor]:
        """Return what must be evaluated before the sample is read."""
        outputs = self._outputs
        return [outputs.tokens, outputs.largest_logits, *(outputs.scores.arrays if outputs.scores else ())]

    def read(self) -> tuple[int, Logprob | None]:
        """Return the token, and its log-probabilities if they were asked for. Raises if the logits had a NaN."""
        token, largest_logit = self._outputs.on_host[self._row]
        refuse_if_not_finite(largest_logit)
        scores = self._outputs.scores
        wants_scores = self._top_logprobs is not None
        return token, scores.read(self._row, self._top_logprobs) if scores and wants_scores else None


def sample_batch(xp: ModuleType, draws: Sequence[Draw]) -> list[Sample]:
    """Return a sample for each draw. `xp` is the module of the logits' type."""
    if xp is not np:
        return _sample(xp, draws) if draws else []
    with np.errstate(invalid="ignore"):  # `Sample.read` reports a NaN
        return [_sample(xp, [draw])[0] for draw in draws]  # one row stays in the processor's cache


def _sample(xp: ModuleType, draws: Sequence[Draw]) -> list[Sample]:
    rows = [draw.logits if draw.logits.ndim == 2 else draw.logits[None] for draw in draws]
    logits = _joined(rows)
    adjusted_rows = [draw.sampler.adjust(row, draw.unsettled) for draw, row in zip(draws, rows, strict=True)]
    unchanged = all(adjusted is row for adjusted, row in zip(adjusted_rows, rows, strict=True))
    samplings = [draw.sampler.sampling for draw in draws]
    keys = [draw.sampler.noise_key(draw.sampler.position + len(draw.unsettled)) for draw in draws]
    tokens = pick_tokens(xp, logits if unchanged else _joined(adjusted_rows), samplings, keys)
    tops = [draw.top_logprobs for draw in draws if draw.top_logprobs is not None]
    scores = Scores.of_rows(xp, logits, tokens, max(tops)) if tops else None
    outputs = _Outputs(tokens, logits.max(axis=1), scores)
    return [
        Sample(tokens if len(draws) == 1 else Part(tokens, row, row + 1), outputs, row, draw.top_logprobs)
        for row, draw in enumerate(draws)
    ]


def _joined(rows: list[Tensor]) -> Tensor:
    return rows[0] if len(rows) == 1 else join(rows)
