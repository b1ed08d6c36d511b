"""What the drafter knows of one sequence, and the features that it makes of that for each candidate token."""

import hashlib
from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Verdict
from warmlm.inference.engines.decode.speculative.draft import Path
from warmlm.inference.engines.decode.speculative.learned.table import (
    CONTEXT_TOKENS,
    EXAMPLE,
    SIGNATURE_SIZE,
    TOP_TOKENS,
    Examples,
    ExampleTable,
    Floats,
    Signatures,
    Tokens,
    similarity,
    top_tokens,
)
from warmlm.inference.sampling.selection import gumbel_noise

_NEIGHBOURS = 24
_SHARPNESS = 8  # a neighbour's weight grows by e with each 1/8 of cosine, and with each further token that matches
_MATCHES = 24  # the latest places in the sequence that count
_LONGEST_MATCH = 8
_FROM_LAST_ROW = 40  # candidates; the token after next is often among the runners-up for the next
_LOGIT_RANGE = 20  # below a row's largest, where a logit stops counting


class Feature(IntEnum):
    # These name candidates.
    NEIGHBOURS = 0  # its chance in the examples of the same token, weighted by how alike the contexts are
    SIMILAR_ROWS = auto()  # and in those of any token, after a similar row
    FOLLOWS_1 = auto()  # how often it follows the latest token in this sequence, and no more of the ending
    FOLLOWS_2 = auto()
    FOLLOWS_3 = auto()
    FOLLOWS_5 = auto()
    FOLLOWS_8 = auto()
    FOLLOWS_GAP = auto()  # how often it is two places after the token before the latest
    # These describe each candidate.
    NEIGHBOURS_LOG = auto()
    SIMILAR_ROWS_LOG = auto()
    LAST_LOGIT = auto()  # in the row that gave the sequence's last token
    IN_SEQUENCE = auto()
    REPEATS = auto()  # it is the latest token again
    NOISE = auto()  # the sampler's
    # These are the same for all candidates.
    ONE = auto()
    IS_FIRST = auto()  # it would be the draft's first token
    NEARNESS = auto()  # of the nearest neighbour
    EXAMPLES = auto()  # how many there are of the token
    LONGEST_MATCH = auto()


# A start for the mixer, which soon moves away from it.
_FIRST_WEIGHTS = {
    Feature.ONE: -7,
    Feature.NEIGHBOURS_LOG: 4,
    Feature.SIMILAR_ROWS_LOG: 2,
    Feature.FOLLOWS_1: 1,
    Feature.FOLLOWS_2: 2,
    Feature.FOLLOWS_3: 2,
    Feature.FOLLOWS_5: 3,
    Feature.FOLLOWS_8: 4,
    Feature.LAST_LOGIT: 3,
    Feature.IN_SEQUENCE: 1,
    Feature.REPEATS: -3,
    Feature.NOISE: 0.5,
}
FIRST_WEIGHTS = np.array([_FIRST_WEIGHTS.get(feature, 0) for feature in Feature], np.float32)

_FOLLOWS = Feature.FOLLOWS_1 + np.array([0, 0, 1, 2, 2, 3, 3, 3, 4])  # by the length of the match
_BACKWARDS = np.arange(_LONGEST_MATCH)


@dataclass(frozen=True)
class Candidates:
    tokens: Tokens
    features: Floats  # [candidate, feature]
    signature: Floats  # a guess at that of the row which predicts them


@dataclass(frozen=True)
class _Row:
    logits: Floats
    top: Tokens
    signature: Floats


class Context:
    def __init__(self, sequence: Sequence, table: ExampleTable, width: int) -> None:
        self._sequence = sequence
        self._table = table
        self._width = width
        self._group = _group_of(sequence.job.request.cache_salt)
        self._occurrences = np.zeros(width, np.float32)
        self._text = np.full(_LONGEST_MATCH, -1, np.intp)  # the sequence's tokens, after some that match nothing
        self._last: _Row | None = None

    @property
    def is_current(self) -> bool:
        """Whether it has read the row that gave the sequence's last token."""
        return self._last is not None and len(self._text) == _LONGEST_MATCH + len(self._sequence.tokens)

    @property
    def signature(self) -> Floats:
        return self._last.signature if self._last else np.zeros(SIGNATURE_SIZE, np.float32)

    def read(self, verdict: Verdict, signatures: Signatures) -> None:
        """Put every row of a pass in the table, and keep the one that gave the last token."""
        tokens = self._sequence.tokens
        known = len(tokens) - len(verdict.rows)
        if len(self._text) != _LONGEST_MATCH + known:
            self._last = None
        new = np.array(tokens[len(self._text) - _LONGEST_MATCH :])
        self._occurrences[new] += 1
        self._text = np.concatenate([self._text, new])

        draft = verdict.draft
        own = signatures.of(verdict.logits)
        examples = np.zeros(len(own), EXAMPLE)
        ending = self._text[known : known + _LONGEST_MATCH].tolist()
        examples["group"] = self._group
        examples["context"] = [[*ending, *path][: -CONTEXT_TOKENS - 1 : -1] for path in draft.paths]
        examples["before"] = own[[draft.rows[path[:-1]] for path in draft.paths]]
        examples["before"][0] = self.signature
        examples["after"] = own
        tops = [top_tokens(row, _FROM_LAST_ROW) for row in verdict.logits]
        best = np.array([top[:TOP_TOKENS] for top in tops])
        best_logits = verdict.logits[np.arange(len(best))[:, None], best]
        weights = np.exp(best_logits - best_logits[:, :1])
        examples["tokens"] = best
        examples["chances"] = weights / weights.sum(axis=1, keepdims=True)
        self._table.add(examples)

        last = verdict.rows[-1]
        self._last = _Row(verdict.logits[last], tops[last], own[last].astype(np.float32))

    def candidates(self, path: Path, signature: Floats) -> Candidates:
        """Return the tokens that may follow the sequence and then `path`. `signature` is that of the row before."""
        last = self._last
        assert last
        ending = np.array([*self._text[-_LONGEST_MATCH:], *path][: -_LONGEST_MATCH - 1 : -1])
        shared = np.zeros(len(Feature), np.float32)
        shared[Feature.ONE] = 1
        shared[Feature.IS_FIRST] = not path
        votes = _Votes()
        next_signature = self._ask_table(ending, signature, votes, shared)
        self._ask_text(ending, votes, shared)
        votes.name(last.top)

        tokens, features = votes.count()
        features += shared[:, None]
        follows = features[Feature.FOLLOWS_1 : Feature.FOLLOWS_GAP + 1]
        follows[:] = 2 * follows / (1 + follows)
        features[Feature.NEIGHBOURS_LOG : Feature.SIMILAR_ROWS_LOG + 1] = np.log1p(500 * features[:2]) / 6
        behind = last.logits[last.top[0]] - last.logits[tokens]
        features[Feature.LAST_LOGIT] = np.maximum(1 - behind / _LOGIT_RANGE, 0)
        features[Feature.IN_SEQUENCE] = np.log1p(self._occurrences[tokens]) / 2
        features[Feature.REPEATS] = tokens == ending[0]
        sampler = self._sequence.sampler
        if not sampler.sampling.is_greedy:
            noise = gumbel_noise(tokens, self._width, sampler.noise_key(sampler.position + len(path)))
            features[Feature.NOISE] = np.minimum(noise - 0.5, 3) * (min(sampler.sampling.temperature, 1.5) / 2)
        return Candidates(tokens, features.T, next_signature)

    def _ask_table(self, ending: Tokens, signature: Floats, votes: "_Votes", shared: Floats) -> Floats:
        """Add the votes of the nearest examples. Return their guess at the next signature."""
        similar, similarities = self._table.nearest_recent(self._group, signature, _NEIGHBOURS // 2)
        guess = votes.add_examples(Feature.SIMILAR_ROWS, similar, _SHARPNESS * similarities)
        examples = self._table.of_token(self._group, int(ending[0]))
        if not len(examples):
            return guess
        earlier_match = examples["context"][:, 1:] == ending[1:CONTEXT_TOKENS]
        nearness = _SHARPNESS * similarity(examples["before"], signature) + earlier_match.cumprod(axis=1).sum(axis=1)
        nearest = nearness.argsort()[-_NEIGHBOURS:]
        shared[Feature.NEARNESS] = nearness[nearest[-1]] / _SHARPNESS
        shared[Feature.EXAMPLES] = np.log1p(len(examples)) / 4
        return votes.add_examples(Feature.NEIGHBOURS, examples.take(nearest), nearness[nearest])

    def _ask_text(self, ending: Tokens, votes: "_Votes", shared: Floats) -> None:
        """Add the votes of the places where the sequence has had this ending before."""
        text = self._text
        places = np.flatnonzero(text[:-1] == ending[0])
        if len(places):
            lengths = (text[places[:, None] - _BACKWARDS] == ending).cumprod(axis=1).sum(axis=1)
            longest = np.argsort(lengths, kind="stable")[-_MATCHES:]
            votes.add(_FOLLOWS[lengths[longest]], text[places[longest] + 1], np.ones(len(longest)))
            shared[Feature.LONGEST_MATCH] = np.log1p(lengths[longest[-1]]) / 2
        places = np.flatnonzero(text[_LONGEST_MATCH:-2] == ending[1])[-_MATCHES // 2 :]
        votes.add(Feature.FOLLOWS_GAP, text[places + _LONGEST_MATCH + 2], np.ones(len(places)))


class _Votes:
    """Collects tokens from several sources, and sums each source's weights for each token."""

    def __init__(self) -> None:
        self._cells: list[Tokens] = []  # a token and a feature in one number
        self._weights: list[np.ndarray] = []

    def add(self, feature: int | Tokens, tokens: Tokens, weights: np.ndarray) -> None:
        self._cells.append(tokens * len(Feature) + feature)
        self._weights.append(weights)

    def name(self, tokens: Tokens) -> None:
        """Make these tokens candidates."""
        self.add(0, tokens, np.zeros(len(tokens)))

    def add_examples(self, feature: Feature, examples: Examples, nearness: np.ndarray) -> Floats:
        """Add a weighted average of the examples' chances. Return the same average of their signatures."""
        weights = np.exp(nearness, dtype=np.float32)
        weights /= weights.sum()
        self.add(feature, examples["tokens"].ravel(), (examples["chances"] * weights[:, None]).ravel())
        return weights @ examples["after"]  # type: ignore[no-any-return]

    def count(self) -> tuple[Tokens, Floats]:
        """Return the candidates, and their sums as [feature, candidate]."""
        voted, features = np.divmod(np.concatenate(self._cells), len(Feature))
        ordered = np.sort(voted)  # np.unique would take twice as long
        tokens = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
        columns = tokens.searchsorted(voted)
        sums = np.bincount(features * len(tokens) + columns, np.concatenate(self._weights), len(Feature) * len(tokens))
        return tokens, sums.astype(np.float32).reshape(len(Feature), -1)


def _group_of(cache_salt: str) -> int:
    return int.from_bytes(hashlib.sha256(cache_salt.encode()).digest()[:4]) >> 1
