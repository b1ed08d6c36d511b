"""Weighs the evidence for each candidate token. It is a small network, trained online on the sampled tokens."""

from dataclasses import dataclass

import numpy as np

from warmlm.inference.engines.decode.speculative.learned.table import Floats

_HIDDEN_UNITS = 24
_BATCH = 4  # examples for each step of Adam
_FIRST_RATE = 0.02
_LEAST_RATE = 0.002
_RATE_STEPS = 500  # the rate falls with the square root of the steps, after about this many


@dataclass(frozen=True)
class Scored:
    features: Floats  # [candidate, feature]
    hidden: Floats
    chances: Floats  # what they leave of 1 is the chance of a token that is no candidate


class Mixer:
    """A candidate's score is linear in its features, plus one hidden layer. It sees no token ids, and so holds no text.

    `state` is the parameters, Adam's two averages, and a count of steps.
    """

    def __init__(self, first_weights: Floats) -> None:
        """Begin as the linear model with these weights."""
        count = len(first_weights)
        size = count + count * _HIDDEN_UNITS + _HIDDEN_UNITS
        self.state = np.zeros((4, size), np.float32)
        self._linear, inputs, self._outputs = np.split(self.state[0], [count, size - _HIDDEN_UNITS])
        self._inputs = inputs.reshape(count, _HIDDEN_UNITS)
        self._linear[:] = first_weights
        self._inputs[:] = np.random.default_rng(0).normal(0, 0.4, self._inputs.shape)
        self._gradients: list[Floats] = []

    def score(self, features: Floats) -> Scored:
        hidden = np.maximum(features @ self._inputs, 0)
        odds = np.exp(np.minimum(features @ self._linear + hidden @ self._outputs, 30))
        return Scored(features, hidden, odds / (1 + odds.sum()))

    def train(self, scored: Scored, was_sampled: np.ndarray) -> None:
        """Lower the cross-entropy. `was_sampled` is true for one candidate, or for none."""
        errors = scored.chances - was_sampled
        of_inputs = (scored.features.T * errors) @ np.sign(scored.hidden) * self._outputs
        self._gradients.append(np.concatenate([errors @ scored.features, of_inputs.ravel(), errors @ scored.hidden]))
        if len(self._gradients) == _BATCH:
            self._step(np.sum(self._gradients, axis=0))
            self._gradients.clear()

    def _step(self, gradient: Floats) -> None:
        parameters, mean, mean_square, steps = self.state
        steps += 1
        mean += 0.1 * (gradient - mean)
        mean_square += max(0.01, 1 / steps[0]) * (gradient**2 - mean_square)
        rate = max(_LEAST_RATE, _FIRST_RATE / (1 + float(steps[0]) / _RATE_STEPS) ** 0.5)
        parameters -= rate * mean / (np.sqrt(mean_square) + 1e-6)
