"""Prompt lookup: drafts what followed the latest tokens when they last occurred, in the prompt or the reply.

A client's prediction of the reply is searched too, as if it came before the prompt.
"""

from bisect import bisect_right
from collections.abc import Mapping

from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.draft import Draft

_LONGEST_DRAFT = 23
_LEAST_CHANCE = 0.1
_SEARCHED = (12, 6, 3, 2, 1)  # the lengths of the endings that are looked for
# Matches are classed by their length, from each of these on.
_MATCH_LENGTHS = (1, 2, 3, 6, 12, 24)
_PRIORS = (0.15, 0.3, 0.5, 0.7, 0.85, 0.93)  # for each class, a first guess at how often its next token is right
_PRIOR_WEIGHT = 4
_PREDICTED_MATCH = 12  # the start of a prediction is trusted like a match of this length


class LookupDrafter(Drafter):
    label = "lookup"
    is_rough = True

    def __init__(self, longest: int | None) -> None:
        self._longest = _LONGEST_DRAFT if longest is None else longest
        self._lookups: dict[Sequence, Lookup] = {}

    def open(self, sequence: Sequence) -> None:
        self._lookups[sequence] = Lookup(sequence.tokens, self._longest, sequence.job.request.prediction)

    def chances(self, sequence: Sequence) -> list[float]:
        return self._lookups[sequence].chances()

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        return {each: Draft.chain(self._lookups[each].continuation(length)) for each, length in lengths.items()}

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        self._lookups.pop(sequence, None)


class Lookup:
    """Follows one growing list of tokens. Each new token shows whether the guess was right, so learning is free."""

    def __init__(self, tokens: list[int], longest: int, prediction: tuple[int, ...] = ()) -> None:
        self._tokens = tokens
        self._longest = longest
        self._text = "".join(map(chr, [*prediction, *tokens]))  # one character a token, for `rfind`
        self._start = len(prediction)  # of `tokens` in the text
        self._guess = 0  # the place of the token that is expected next
        self._matched = _PREDICTED_MATCH if prediction else 0  # how many tokens before that place match the latest ones
        self._right = [prior * _PRIOR_WEIGHT for prior in _PRIORS]
        self._tried = [float(_PRIOR_WEIGHT)] * len(_PRIORS)

    def chances(self) -> list[float]:
        for token in self._tokens[len(self._text) - self._start :]:
            self._advance(chr(token))
        if not self._matched:
            return []
        chances = []
        chance = 1.0
        for matched in range(self._matched, self._matched + self._longest):
            kind = _class_of(matched)
            chance *= self._right[kind] / self._tried[kind]
            if chance < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def continuation(self, length: int) -> list[int]:
        """Return the tokens after the match. One that runs up to the end is a repetition, and goes round again."""
        following = list(map(ord, self._text[self._guess : self._guess + length]))
        return (following * length)[:length]

    def _advance(self, token: str) -> None:
        if self._matched:
            kind = _class_of(self._matched)
            was_right = self._text[self._guess] == token
            self._right[kind] = 0.99 * self._right[kind] + was_right
            self._tried[kind] = 0.99 * self._tried[kind] + 1
            self._guess += 1
            self._matched = self._matched + 1 if was_right else 0
        self._text += token
        self._look_for_longer_match()

    def _look_for_longer_match(self) -> None:
        before_last = len(self._text) - 1
        for length in _SEARCHED:
            if length <= self._matched:
                return
            ending = self._text[-length:]
            # When a file is being copied with edits, the right place is just past the one that was lost.
            found = self._text.find(ending, max(0, self._guess - length), min(self._guess + 32, before_last))
            if found < 0:
                found = self._text.rfind(ending, 0, before_last)
            if found >= 0:
                self._guess = found + len(ending)
                self._matched = len(ending)
                return


def _class_of(matched: int) -> int:
    return bisect_right(_MATCH_LENGTHS, matched) - 1
