"""Decides which of a step's short spans share a forward pass, and in which way."""

from dataclasses import dataclass

from warmlm.inference.kv.stack import is_one_stack, padding_bytes, stack_row
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.passes import Pass, ragged_pass, single_pass, stacked_pass

# With more padding than this for each sequence, attention is bound by the KV that it reads and not by its
# launches. A ragged pass then costs as little, and saves the memory.
_PADDING_TOKENS = 4096


@dataclass(frozen=True)
class Batching:
    """The kinds of batched pass that a model accepts."""

    ragged: bool = False
    stacked: bool = False  # of spans with the same number of tokens
    padded: bool = False  # stacked, of spans with any number

    def group(self, spans: list[Span], free_bytes: int) -> list[tuple[Pass, list[Span]]]:
        """Return the passes that compute `spans`. Their stacks have at most `free_bytes` of padding in all."""
        if len(spans) < 2 or not (self.ragged or self.stacked):
            return [(single_pass, [span]) for span in spans]
        as_stacked = sorted(spans, key=lambda span: stack_row(span.state))
        if is_one_stack([span.state for span in as_stacked]):
            spans = as_stacked
        even = len({len(span.tokens) for span in spans}) == 1
        ragged = self.ragged and (not spans[0].state.layout.recurrent or all(len(span.tokens) == 1 for span in spans))
        stackable = self.stacked and (even or self.padded)
        fits = padding_bytes([span.state for span in spans]) <= free_bytes
        if stackable and fits and (not ragged or (even and _mean_padding(spans) <= _PADDING_TOKENS)):
            return [(stacked_pass, spans)]
        if ragged:
            return [(ragged_pass, spans)]
        parts = _split_by_length(spans) if stackable else _split_by_tokens(spans)
        return [group for part in parts for group in self.group(part, free_bytes // len(parts))]


def _mean_padding(spans: list[Span]) -> int:
    lengths = [span.state.length for span in spans]
    return max(lengths) - sum(lengths) // len(lengths)


def _split_by_length(spans: list[Span]) -> list[list[Span]]:
    """Split the sequences in two, at the widest gap between their lengths."""
    ordered = sorted(spans, key=lambda span: span.state.length)
    cut = max(range(1, len(ordered)), key=lambda index: ordered[index].state.length - ordered[index - 1].state.length)
    return [ordered[:cut], ordered[cut:]]


def _split_by_tokens(spans: list[Span]) -> list[list[Span]]:
    """Group the spans by their number of tokens. If all have the same number, give each a group of its own."""
    counts = sorted({len(span.tokens) for span in spans})
    if len(counts) == 1:
        return [[span] for span in spans]
    return [[span for span in spans if len(span.tokens) == count] for count in counts]
