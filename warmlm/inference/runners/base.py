"""What an engine needs of a runner, whichever forward path it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.inference.kv.state import SequenceCache

# Logits and sampled tokens are MLX's arrays where the runner is lazy, and numpy's elsewhere.
Array = mx.array | NDArray[np.generic]


@dataclass(frozen=True)
class Span:
    """One sequence's part in a forward pass: its next tokens."""

    state: SequenceCache
    tokens: list[int] | mx.array  # an array while the pass that samples the token is still running
    wanted: int  # how many of the last tokens need logits
    embeddings: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # of image tokens, by position
