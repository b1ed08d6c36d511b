"""Implements SigLIP, the vision transformer of Gemma 3, Idefics3 and SmolVLM."""

import mlx.core as mx
from mlx import nn

from warmlm.models.vision.family import Config, Pixels, Tile
from warmlm.models.vision.layers import activation, attend


def cut_patches(pixels: Pixels, side: int) -> Tile:
    """Cut [channel, height, width] into squares, row by row. What is left at the edges is dropped."""
    channels, height, width = pixels.shape
    rows = height // side
    columns = width // side
    squares = pixels[:, : rows * side, : columns * side].reshape(channels, rows, side, columns, side)
    return Tile(squares.transpose(1, 3, 0, 2, 4).reshape(rows * columns, -1), rows, columns)


class Siglip(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embeddings = {
            "patch_embedding": nn.Linear(config.num_channels * config.patch_size**2, config.hidden_size),
            "position_embedding": nn.Embedding((config.image_size // config.patch_size) ** 2, config.hidden_size),
        }
        self.encoder = {"layers": [_Layer(config) for _ in range(config.num_hidden_layers)]}
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def __call__(self, tile: Tile) -> mx.array:
        patches = mx.array(tile.patches).astype(self.post_layernorm.weight.dtype)
        positions = self.embeddings["position_embedding"](mx.arange(len(tile.patches)))
        x: mx.array = self.embeddings["patch_embedding"](patches) + positions
        for layer in self.encoder["layers"]:
            x = layer(x)
        normed: mx.array = self.post_layernorm(x)
        return normed


class _Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.hidden_size
        self._heads = config.num_attention_heads
        self._activate = activation(config.hidden_act)
        self.layer_norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.self_attn = {name: nn.Linear(width, width) for name in ("q_proj", "k_proj", "v_proj", "out_proj")}
        self.layer_norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = {
            "fc1": nn.Linear(width, config.intermediate_size),
            "fc2": nn.Linear(config.intermediate_size, width),
        }

    def __call__(self, x: mx.array) -> mx.array:
        normed = self.layer_norm1(x)
        size = x.shape[-1] // self._heads
        parts = [self.self_attn[name](normed).reshape(-1, self._heads, size) for name in ("q_proj", "k_proj", "v_proj")]
        queries, keys, values = parts
        x = x + self.self_attn["out_proj"](attend(queries, keys, values, size**-0.5))
        update: mx.array = self.mlp["fc2"](self._activate(self.mlp["fc1"](self.layer_norm2(x))))
        return x + update
