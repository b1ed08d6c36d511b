"""Drafts the text that a grammar leaves no choice about, such as the keys of a JSON object."""

from collections.abc import Mapping

from warmlm.inference.engines.decode.sequence import Sequence
from warmlm.inference.engines.decode.speculative.base import Drafter
from warmlm.inference.engines.decode.speculative.draft import Draft

_LONGEST_DRAFT = 23
_USUAL_SPLIT = 0.95  # the chance that the model splits forced text into tokens as the tokenizer does


class ForcedDrafter(Drafter):
    def __init__(self, longest: int | None) -> None:
        self._longest = _LONGEST_DRAFT if longest is None else longest
        self._forced: dict[Sequence, list[int]] = {}

    def chances(self, sequence: Sequence) -> list[float]:
        constraint = sequence.sampler.constraint
        if not constraint:
            return []
        self._forced[sequence] = constraint.forced_tokens()[: self._longest]
        return [_USUAL_SPLIT ** (place + 1) for place in range(len(self._forced[sequence]))]

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        return {sequence: Draft.chain(self._forced[sequence][:length]) for sequence, length in lengths.items()}

    def release(self, sequence: Sequence, *, keep: bool) -> None:
        self._forced.pop(sequence, None)
