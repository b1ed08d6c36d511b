"""What the definitions of our own families have in common."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from warmlm.json_types import JsonObject

Ints = NDArray[np.int32]

# Takes a layer's index and its queries, keys and values, as [1, head, token, size]. The caller chooses the mask.
Attend = Callable[[int, mx.array, mx.array, mx.array], mx.array]


class Config(JsonObject):
    """A configuration in the form that mlx-lm's loader builds."""

    @classmethod
    def from_dict(cls, config: JsonObject) -> "Config":
        return cls(config)

    def require(self, **supported: tuple[object, ...]) -> None:
        """Raise `ValueError` if one of these settings has a value that is not among its supported ones."""
        for name, values in supported.items():
            if self.get(name) is not None and self[name] not in values:
                raise ValueError(f"{name} is {self[name]!r}, and only {values[0]!r} is supported")


def attend_to_all(index: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=queries.shape[-1] ** -0.5)


def split_heads(x: mx.array, heads: int) -> mx.array:
    return x.reshape(1, x.shape[0], heads, -1).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).reshape(x.shape[2], -1)
