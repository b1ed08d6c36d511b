"""Describes Qwen2.5-VL, whose encoder attends within small windows in most of its layers."""

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.models.vision.families import qwen
from warmlm.models.vision.family import Config, Tile
from warmlm.models.vision.language import ImageInputs
from warmlm.models.vision.layers import activation


class Qwen25(qwen.Qwen):
    def new_encoder(self) -> nn.Module:
        return _Encoder(self.config.vision_config)

    def image_inputs(self) -> ImageInputs:
        """The pairs of a head come in three sections: time, then row, then column."""
        sections = self.config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
        return ImageInputs(tuple(axis for axis, length in enumerate(sections) for _ in range(length)))


class _Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        merged_width = config.hidden_size * config.spatial_merge_size**2
        self.patch_embed = qwen.patch_embedding(config, bias=False)
        self.blocks = [_Block(config) for _ in range(config.depth)]
        self.merger = {
            "ln_q": nn.RMSNorm(config.hidden_size, qwen.NORM_EPSILON),
            "mlp": [nn.Linear(merged_width, merged_width), nn.GELU(), nn.Linear(merged_width, config.out_hidden_size)],
        }

    def __call__(self, tile: Tile) -> mx.array:
        config = self._config
        coordinates = qwen.patch_coordinates(tile, config.spatial_merge_size)
        order, windows = _sort_into_windows(coordinates, config.window_size // config.patch_size)
        x = self.patch_embed["proj"](mx.array(tile.patches[order]).astype(self.merger["ln_q"].weight.dtype))
        sorted_coordinates = mx.array(coordinates[:, order])
        for index, block in enumerate(self.blocks):
            x = block(x, sorted_coordinates, qwen.ONE_WINDOW if index in config.fullatt_block_indexes else windows)
        unsorted = self.merger["ln_q"](x)[mx.array(np.argsort(order))]
        merged: mx.array = unsorted.reshape(len(order) // config.spatial_merge_size**2, -1)
        for layer in self.merger["mlp"]:
            merged = layer(merged)
        return merged


def _sort_into_windows(coordinates: NDArray[np.int32], side: int) -> tuple[NDArray[np.intp], qwen.Windows]:
    """Return an order of the patches in which each window is one run, and the windows in that order.

    Windows at the edges are smaller. Those of one size are put together, so that they are one batch and need no mask.
    """
    rows, columns = coordinates // side
    window = rows * (columns.max() + 1) + columns
    window_size = np.bincount(window)[window]
    windows = []
    start = 0
    for size, patches in zip(*np.unique(window_size, return_counts=True), strict=True):
        windows.append((slice(start, start + int(patches)), int(patches // size)))
        start += int(patches)
    return np.lexsort((window, window_size)), windows


class _Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._activate = activation(config.hidden_act)
        self.norm1 = nn.RMSNorm(config.hidden_size, qwen.NORM_EPSILON)
        self.attn = qwen.Attention(config)
        self.norm2 = nn.RMSNorm(config.hidden_size, qwen.NORM_EPSILON)
        self.mlp = {
            "gate_proj": nn.Linear(config.hidden_size, config.intermediate_size),
            "up_proj": nn.Linear(config.hidden_size, config.intermediate_size),
            "down_proj": nn.Linear(config.intermediate_size, config.hidden_size),
        }

    def __call__(self, x: mx.array, coordinates: mx.array, windows: qwen.Windows) -> mx.array:
        x = x + self.attn(self.norm1(x), coordinates, windows)
        normed = self.norm2(x)
        update: mx.array = self.mlp["down_proj"](
            self._activate(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        )
        return x + update
