"""Makes one of mlx-lm's language models accept images, by wrapping three of its calls in place.

The model keeps its attributes and the names of its weights, and a pass without images runs the code that it had.
"""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx
from mlx import nn

from warmlm.models.families.patching import mix_in


class Substitute(Protocol):
    """Puts image embeddings in the place of their placeholder tokens. A runner passes one to the model."""

    def __call__(self, x: mx.array, start: int = 0) -> mx.array:
        """Return `x`, with each image token's row replaced by the encoder's output from column `start` on."""


@dataclass(frozen=True)
class ImageInputs:
    """Says what a family's images change in its language model, beyond the input embeddings."""

    rope_axes: tuple[int, ...] = ()  # M-RoPE: for each pair of a head, whether it turns with time (0), row or column
    deepstack_layers: int = 0  # each of this many first layers has more image features added to its output


class _Pass:
    """Holds the inputs of the pass that is being built, which mlx-lm's classes have no argument for."""

    substitute: Substitute | None = None
    positions: mx.array | list[mx.array] | None = None  # each token's time, row and column


def accept_images(model: nn.Module, inputs: ImageInputs) -> None:
    """Make `model` take the `substitute` and `positions` that runners give for a span with images."""
    current = _Pass()
    _mix_in(model, _TakesImages, current)
    model.takes_positions = bool(inputs.rope_axes)
    for index, layer in enumerate(model.layers):
        if index < inputs.deepstack_layers:
            _mix_in(layer, _AddsImageFeatures, current)
            layer.feature_index = index + 1  # the input embeddings are the first of a token's features
        if inputs.rope_axes and "self_attn" in layer:  # a hybrid's recurrent layers have no positions
            layer.self_attn.rope = _MultimodalRope(layer.self_attn.rope, inputs.rope_axes, current)


def _mix_in(module: nn.Module, mixin: type, current: _Pass) -> None:
    mix_in(module, mixin)
    module.current_pass = current


class _TakesImages(nn.Module):
    takes_embeddings = True

    def __call__(
        self,
        tokens: mx.array,
        cache: list[object] | None = None,
        substitute: Substitute | None = None,
        positions: mx.array | list[mx.array] | None = None,
    ) -> mx.array:
        language_model = self.get("language_model", self)
        embed = language_model.model.embed_tokens
        embeddings = substitute(embed(tokens)) if substitute else None
        self.current_pass.substitute = substitute
        self.current_pass.positions = positions
        try:
            logits: mx.array = super().__call__(tokens, cache=cache, input_embeddings=embeddings)
        finally:
            self.current_pass.substitute = None
            self.current_pass.positions = None
        return logits


class _AddsImageFeatures(nn.Module):
    """A decoder layer with Qwen3-VL's DeepStack."""

    def __call__(self, *arguments: object, **options: object) -> mx.array:
        hidden: mx.array = super().__call__(*arguments, **options)
        substitute = self.current_pass.substitute
        if substitute:
            hidden = hidden + substitute(hidden * 0, self.feature_index * hidden.shape[-1])
        return hidden


class _MultimodalRope(nn.Module):
    """Turns each pair of a head by the token's time, row or column.

    It runs the model's own RoPE once for each axis and picks from the results. A text token's three positions are
    equal, so it gets the same bits as from one run, and its KV does not depend on what else is in its pass.
    """

    def __init__(self, rope: nn.Module, axes: tuple[int, ...], current: _Pass) -> None:
        super().__init__()
        self.rope = rope
        self._axes = axes
        self._current = current

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        positions = self._current.positions
        if positions is None:
            return self.rope(x, offset=offset)  # type: ignore[no-any-return]
        batch, heads, length, size = x.shape
        by_token = x.swapaxes(1, 2).reshape(batch * length, heads, 1, size)
        axes = [*self._axes, *self._axes] + [0] * (size - 2 * len(self._axes))  # the rest of a head does not turn
        turned: mx.array = self.rope(by_token, offset=positions[0].reshape(-1))
        for axis in (1, 2):
            uses_axis = mx.array([each == axis for each in axes])
            turned = mx.where(uses_axis, self.rope(by_token, offset=positions[axis].reshape(-1)), turned)
        return turned.reshape(batch, length, heads, size).swapaxes(1, 2)
