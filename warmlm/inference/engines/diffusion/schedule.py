"""Which masks each step of a masked-diffusion reply fills. It touches no tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Block:
    places: range  # in the reply
    steps: int


def cut_blocks(length: int, block_length: int, steps: int | None) -> list[Block]:
    """Cut a reply into blocks, which share the steps by length: at least one each, and at most one a token."""
    steps = min(steps or length, length)
    blocks = []
    given = 0
    for start in range(0, length, block_length):
        end = min(length, start + block_length)
        blocks_after = math.ceil((length - end) / block_length)
        own = max(1, min(end - start, steps * end // length - given, steps - given - blocks_after))
        blocks.append(Block(range(start, end), own))
        given += own
    return blocks


def places_to_fill(confidences: Mapping[int, float], steps_left: int, threshold: float | None) -> list[int]:
    """Choose the surest masks: an even share of those left, or all that reach `threshold` if they are more."""
    count = math.ceil(len(confidences) / steps_left)
    if threshold is not None:
        count = max(count, sum(confidence >= threshold for confidence in confidences.values()))
    return sorted(confidences, key=lambda place: (-confidences[place], place))[:count]
