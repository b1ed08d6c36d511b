"""Drafts what followed the latest tokens when they last occurred, in the prompt or the reply."""

from bisect import bisect_right
from typing import Any

from warmlm.inference.engines.decode.speculative.base import Draft, Drafter
from warmlm.inference.job import Sequence

_LONGEST_DRAFT = 23
_SEARCHED = (12, 6, 3, 2, 1)  # lengths of the endings that we look for
# By length of the match, from each of these on: a first guess at how often its next token is right.
_MATCH_LENGTHS = (1, 2, 3, 6, 12, 24)
_PRIORS = (0.15, 0.3, 0.5, 0.7, 0.85, 0.93)
_PRIOR_WEIGHT = 4


class LookupDrafter(Drafter):
    mode = "lookup"

    def __init__(self, longest: int | None) -> None:
        self._longest = _LONGEST_DRAFT if longest is None else longest

    def open(self, sequence: Sequence) -> "Lookup":
        return Lookup(sequence.tokens, self._longest)

    def propose(self, asks: dict[Any, int]) -> dict[Draft, list[int]]:
        return {draft: draft.continuation(length) for draft, length in asks.items()}


class Lookup(Draft):
    """Every new token shows whether our guess was right, drafted or not, so learning costs no passes."""

    def __init__(self, tokens: list[int], longest: int) -> None:
        self._tokens, self._longest = tokens, longest  # the sequence's own list, which grows
        self._text = "".join(map(chr, tokens))  # one character a token, for `rfind`
        self._next = self._matched = 0  # the place of our guess, and how many tokens before it match
        self._right = [prior * _PRIOR_WEIGHT for prior in _PRIORS]
        self._tried = [float(_PRIOR_WEIGHT)] * len(_PRIORS)

    def chances(self) -> list[float]:
        for token in self._tokens[len(self._text) :]:
            self._advance(chr(token))
        chances, chance = [], 1.0
        for matched in range(self._matched, self._matched + self._longest) if self._matched else ():
            kind = bisect_right(_MATCH_LENGTHS, matched) - 1
            if (chance := chance * self._right[kind] / self._tried[kind]) < 0.1:
                break
            chances.append(chance)
        return chances

    def continuation(self, length: int) -> list[int]:
        """A match that runs up to the end is a repetition, and goes round again."""
        following = self._tokens[self._next : self._next + length]
        return (following * length)[:length]

    def _advance(self, token: str) -> None:
        if self._matched:
            kind, right = bisect_right(_MATCH_LENGTHS, self._matched) - 1, self._text[self._next] == token
            self._right[kind] = 0.99 * self._right[kind] + right
            self._tried[kind] = 0.99 * self._tried[kind] + 1
            self._next, self._matched = self._next + 1, self._matched + 1 if right else 0
        self._text += token
        for length in _SEARCHED:
            if length <= self._matched:
                return
            ending = self._text[-length:]
            # When a file is being copied with edits, the right place is just past the one that we lost.
            at = self._text.find(ending, max(0, self._next - length), min(self._next + 32, len(self._text) - 1))
            at = at if at >= 0 else self._text.rfind(ending, 0, len(self._text) - 1)
            if at >= 0:
                self._next, self._matched = at + len(ending), len(ending)
                return
