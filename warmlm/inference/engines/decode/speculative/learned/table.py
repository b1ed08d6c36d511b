"""The table of examples: for each row that the model has computed, its context and the tokens that it favoured.

A *signature* stands for the model's last hidden state. It is the logits of a few fixed tokens, which are a linear
projection of that state, and which every runner of every model family gives.
"""

import numpy as np
from numpy.typing import NDArray

from warmlm.inference.sampling.selection import at_least_largest

Floats = NDArray[np.float32]
Tokens = NDArray[np.intp]

SIGNATURE_SIZE = 128
CONTEXT_TOKENS = 3
TOP_TOKENS = 8
EXAMPLE = np.dtype(
    [
        ("group", "<i4"),  # stands for the request's cache_salt
        ("context", "<i4", CONTEXT_TOKENS),  # the row's token, and then those before it
        ("before", "i1", SIGNATURE_SIZE),  # the signature of the row before
        ("after", "i1", SIGNATURE_SIZE),  # and the row's own
        ("tokens", "<i4", TOP_TOKENS),
        ("chances", "<f2", TOP_TOKENS),
    ]
)
Examples = NDArray[np.void]
_OPAQUE = np.dtype((np.void, EXAMPLE.itemsize))  # numpy copies these whole, and examples slowly, field by field

SIGNATURE_LENGTH = 300  # as a vector, which makes its numbers fit in a byte
_AVERAGED_ROWS = 4096
_SEARCHED_EXAMPLES = 384  # the latest ones of a token
_RECENT_EXAMPLES = 2048


class Signatures:
    """Turns logits into signatures. `statistics` is the mean of each number, its variance, and a count of rows."""

    def __init__(self, width: int) -> None:
        self._tokens = np.arange(SIGNATURE_SIZE) * width // SIGNATURE_SIZE
        self.statistics = np.zeros((3, SIGNATURE_SIZE), np.float32)

    def of(self, logits: Floats) -> NDArray[np.int8]:
        mean, variance, count = self.statistics
        probes = logits.take(self._tokens, axis=1)
        probes[probes == -np.inf] = 0  # some models rule tokens out
        centred = probes - probes.sum(axis=1, keepdims=True) / SIGNATURE_SIZE - mean
        count += len(logits)
        step = 1 / min(count[0], _AVERAGED_ROWS)
        mean += step * centred.sum(axis=0)
        variance += step * (centred**2 - variance).sum(axis=0)
        scaled = centred / np.sqrt(variance + 1e-6)
        scaled *= SIGNATURE_LENGTH / (np.sqrt((scaled**2).sum(axis=1, keepdims=True)) + 1e-6)
        return np.minimum(np.maximum(scaled, -127), 127).astype(np.int8)  # type: ignore[no-any-return]


def top_tokens(row: Floats, count: int) -> Tokens:
    """Return the tokens with the largest logits, the largest first."""
    tokens = at_least_largest(row, count)
    return tokens[row[tokens].argsort()[: -count - 1 : -1]]


def similarity(signatures: NDArray[np.int8] | Floats, signature: Floats) -> Floats:
    """Return cosines."""
    return signatures @ (signature / SIGNATURE_LENGTH**2)  # type: ignore[return-value]


def table_bytes(capacity: int) -> int:
    return capacity * (EXAMPLE.itemsize + 8) + _RECENT_EXAMPLES * SIGNATURE_SIZE * 4


class ExampleTable:
    """A ring of the latest examples. Its pages take no memory until they are written."""

    def __init__(self, capacity: int) -> None:
        self.added = 0
        self._examples = np.zeros(capacity, _OPAQUE)
        self._keys = np.zeros(capacity, np.int64)  # the group and the token, side by side for a quick search
        recent = min(capacity, _RECENT_EXAMPLES)
        self._recent_signatures = np.zeros((recent, SIGNATURE_SIZE), np.float32)

    @property
    def capacity(self) -> int:
        return len(self._examples)

    def add(self, examples: Examples) -> None:
        examples = examples[-self.capacity :]
        numbers = np.arange(self.added, self.added + len(examples))
        places = numbers % self.capacity
        self._examples[places] = examples.view(_OPAQUE)
        self._keys[places] = examples["group"].astype(np.int64) << 32 | examples["context"][:, 0]
        recent = len(self._recent_signatures)
        self._recent_signatures[numbers[-recent:] % recent] = examples["before"][-recent:]
        self.added += len(examples)

    def latest(self, count: int) -> Examples:
        """Return up to this many examples, the oldest first."""
        count = min(count, self.added, self.capacity)
        return self._examples[np.arange(self.added - count, self.added) % self.capacity].view(EXAMPLE)

    def of_token(self, group: int, token: int) -> Examples:
        """Return the group's latest examples whose row had this token."""
        places = np.flatnonzero(self._keys[: self.added] == (group << 32 | token))
        if len(places) > _SEARCHED_EXAMPLES:
            newest = int(places.searchsorted(self.added % self.capacity))
            places = places[np.arange(newest - _SEARCHED_EXAMPLES, newest)]  # a negative place wraps, as the ring does
        return self._examples[places].view(EXAMPLE)

    def nearest_recent(self, group: int, signature: Floats, count: int) -> tuple[Examples, Floats]:
        """Return the group's recent examples that followed the most similar rows, and those similarities."""
        recent = len(self._recent_signatures)
        similarities = similarity(self._recent_signatures[: self.added], signature)
        slots = np.argpartition(similarities, -count)[-count:] if self.added > count else np.arange(self.added)
        numbers = self.added - 1 - (self.added - 1 - slots) % recent
        places = numbers % self.capacity
        in_group = self._keys[places] >> 32 == group
        return self._examples[places[in_group]].view(EXAMPLE), similarities[slots[in_group]]
