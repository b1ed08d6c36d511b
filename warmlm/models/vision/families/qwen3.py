"""Describes Qwen3-VL and Qwen3.5, which share an encoder.

Qwen3-VL also feeds some of the encoder's middle layers into the language model's first layers, which it calls
DeepStack. Those features follow the input embedding in each row that the encoder gives.
"""

import math

import mlx.core as mx
import numpy as np
from mlx import nn

from warmlm.models.vision.families import qwen
from warmlm.models.vision.family import Config, Tile
from warmlm.models.vision.language import ImageInputs
from warmlm.models.vision.layers import activation


class Qwen3(qwen.Qwen):
    def new_encoder(self) -> nn.Module:
        return _Encoder(self.config.vision_config, self._deepstack_blocks())

    def image_inputs(self) -> ImageInputs:
        """M-RoPE is interleaved: pairs cycle through time, row and column, and those left over get time."""
        text = self.config.text_config
        usual = [24, 20, 20] if self._has_deepstack() else [11, 11, 10]
        sections = text.rope_parameters.get("mrope_section", usual)
        pairs = int(text.head_dim * text.rope_parameters.get("partial_rotary_factor", 1)) // 2
        axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
        return ImageInputs(axes, len(self._deepstack_blocks()))

    def _has_deepstack(self) -> bool:
        return bool(self.config.model_type.startswith("qwen3_vl"))

    def _deepstack_blocks(self) -> list[int]:
        return list(self.config.vision_config.deepstack_visual_indexes) if self._has_deepstack() else []


class _Encoder(nn.Module):
    def __init__(self, config: Config, deepstack_blocks: list[int]) -> None:
        super().__init__()
        self._config = config
        self._deepstack_blocks = deepstack_blocks
        self.patch_embed = qwen.patch_embedding(config, bias=True)
        self.pos_embed = nn.Embedding(config.num_position_embeddings, config.hidden_size)
        self.blocks = [_Block(config) for _ in range(config.depth)]
        self.merger = _Merger(config, norms_merged=False)
        self.deepstack_merger_list = [_Merger(config, norms_merged=True) for _ in deepstack_blocks]

    def __call__(self, tile: Tile) -> mx.array:
        coordinates = mx.array(qwen.patch_coordinates(tile, self._config.spatial_merge_size))
        dtype = self.merger.norm.weight.dtype
        x = self.patch_embed["proj"](mx.array(tile.patches).astype(dtype))
        x = x + self._position_grid(tile)[coordinates[0], coordinates[1]].astype(dtype)
        deepstack = []
        for index, block in enumerate(self.blocks):
            x = block(x, coordinates)
            if index in self._deepstack_blocks:
                deepstack.append(self.deepstack_merger_list[self._deepstack_blocks.index(index)](x))
        return mx.concatenate([self.merger(x), *deepstack], axis=1)

    def _position_grid(self, tile: Tile) -> mx.array:
        """Stretch the learned square of position embeddings to the tile's shape, bilinearly."""
        side = math.isqrt(self._config.num_position_embeddings)
        square = self.pos_embed(mx.arange(side * side)).reshape(side, side, -1)
        return _stretch(_stretch(square, tile.rows).swapaxes(0, 1), tile.columns).swapaxes(0, 1)


def _stretch(grid: mx.array, length: int) -> mx.array:
    """Interpolate along the first axis, so that both ends stay where they are."""
    places = np.linspace(0, len(grid) - 1, length, dtype=np.float32)
    below = grid[mx.array(np.floor(places).astype(np.int32))]
    above = grid[mx.array(np.ceil(places).astype(np.int32))]
    fraction = mx.array(places % 1)[:, None, None]
    return below * (1 - fraction) + above * fraction


class _Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._activate = activation(config.hidden_act)
        self.norm1 = nn.LayerNorm(config.hidden_size, qwen.NORM_EPSILON)
        self.attn = qwen.Attention(config)
        self.norm2 = nn.LayerNorm(config.hidden_size, qwen.NORM_EPSILON)
        self.mlp = {
            "linear_fc1": nn.Linear(config.hidden_size, config.intermediate_size),
            "linear_fc2": nn.Linear(config.intermediate_size, config.hidden_size),
        }

    def __call__(self, x: mx.array, coordinates: mx.array) -> mx.array:
        x = x + self.attn(self.norm1(x), coordinates)
        update: mx.array = self.mlp["linear_fc2"](self._activate(self.mlp["linear_fc1"](self.norm2(x))))
        return x + update


class _Merger(nn.Module):
    """Turns each square of patches into one embedding. It normalises either the patches or the merged squares."""

    def __init__(self, config: Config, *, norms_merged: bool) -> None:
        super().__init__()
        self._merged_width = config.hidden_size * config.spatial_merge_size**2
        self.norm = nn.LayerNorm(self._merged_width if norms_merged else config.hidden_size, qwen.NORM_EPSILON)
        self.linear_fc1 = nn.Linear(self._merged_width, self._merged_width)
        self.linear_fc2 = nn.Linear(self._merged_width, config.out_hidden_size)

    def __call__(self, x: mx.array) -> mx.array:
        merged = self.norm(x.reshape(-1, self.norm.dims)).reshape(-1, self._merged_width)
        embeddings: mx.array = self.linear_fc2(nn.gelu(self.linear_fc1(merged)))
        return embeddings
