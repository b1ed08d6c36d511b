"""Lists a model's weights, and brings them into memory."""

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from warmlm.models.checkpoint.base import BetweenSteps


def weights_of(model: nn.Module) -> dict[str, mx.array]:
    """Return the model's arrays by their dotted names."""
    return dict(tree_flatten(model.parameters()))


def bytes_of(model: nn.Module) -> int:
    """Return the memory that the model's weights take once they are read."""
    return sum(array.nbytes for array in weights_of(model).values())


def read_weights(model: nn.Module, between_steps: BetweenSteps) -> None:
    """Bring lazy weights into memory one tensor at a time, so that what they are made from is never all there."""
    for array in weights_of(model).values():
        mx.eval(array)
        between_steps()
