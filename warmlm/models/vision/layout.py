"""Works out how a prompt's images change its tokens' positions and attention. It touches no tensor."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmlm.chat.prompts.images import Placed


def rope_positions(images: Sequence[Placed], start: int, end: int) -> NDArray[np.int32] | None:
    """Return the time, row and column of the tokens from `start` to `end`, or None if all three are their indices.

    An image's tokens share one time and count their rows and columns from it. The text after it goes on from the
    largest of those, so it falls behind its index.
    """
    earlier = [placed for placed in images if placed.image.grid and placed.places[0] < end]
    if not earlier:
        return None
    indices = np.arange(start, end, dtype=np.int32)
    positions = np.stack([indices] * 3, axis=1)
    behind = 0
    for placed in earlier:
        assert placed.image.grid
        rows, columns = placed.image.grid
        first = placed.places[0]
        after = first + rows * columns
        inside = (first <= indices) & (indices < after)
        row, column = np.divmod(indices[inside] - first, columns)
        positions[inside] = first - behind + np.stack([np.zeros_like(row), row, column], axis=1)
        behind += rows * columns - max(rows, columns)
        positions[indices >= after] = indices[indices >= after, None] - behind
    return positions


def bidirectional_blocks(images: Sequence[Placed], start: int, end: int) -> tuple[range, ...]:
    """Return the runs of tokens that attend to each other both ways, of those that reach into this range."""
    blocks = [range(placed.places[0], placed.places[-1] + 1) for placed in images if placed.image.bidirectional]
    return tuple(block for block in blocks if block.start < end and start < block.stop)


def whole_blocks_end(images: Sequence[Placed], start: int, end: int) -> int:
    """Extend a prefill chunk's `end` so that it cuts no bidirectional block, whose tokens need all of its keys."""
    blocks = bidirectional_blocks(images, start, end) if start < end else ()
    return max([end, *(block.stop for block in blocks)])
