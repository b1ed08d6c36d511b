"""Holds what Qwen2.5-VL, Qwen3-VL and Qwen3.5 share. They take a picture at nearly its own size.

Their patches come square by square, and each square of 2 x 2 patches is merged into one embedding.
"""

import math

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray
from PIL import Image

from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.vision.family import Config, Family, Prepared, Tile
from warmlm.models.vision.layers import attend, rope_periods, rotate

# A 1920 x 1080 screenshot keeps its size. The checkpoints allow 16 million, which would take gigabytes to encode.
MAX_PIXELS = 2**21
NORM_EPSILON = 1e-6

# Runs of patches, each as its slice and the number of equal windows in it. A patch attends within its window.
Windows = list[tuple[slice, int]]
ONE_WINDOW: Windows = [(slice(None), 1)]


class Qwen(Family):
    prefixes = (("visual.", ""), ("vision_tower.", ""))
    processor_class = "Qwen2VLImageProcessorPil"

    def __init__(self, checkpoint: FolderCheckpoint, config: Config) -> None:
        super().__init__(checkpoint, config)
        self.placeholder = self.config.image_token_id

    def prepare(self, picture: Image.Image, low_detail: bool) -> Prepared:
        size = self._process.size
        bounds = {"shortest_edge": size.shortest_edge, "longest_edge": min(size.longest_edge, MAX_PIXELS)}  # in pixels
        output = self._process([picture], size=bounds)
        _, rows, columns = output["image_grid_thw"][0].tolist()
        side = self.config.vision_config.spatial_merge_size
        grid = (rows // side, columns // side)
        return Prepared([Tile(output["pixel_values"], rows, columns)], [self.placeholder] * math.prod(grid), grid)


def patch_embedding(config: Config, *, bias: bool) -> dict[str, nn.Module]:
    """Return the layer that embeds a patch. A still picture fills each of a patch's frames."""
    inputs = config.in_channels * config.temporal_patch_size * config.patch_size**2
    return {"proj": nn.Linear(inputs, config.hidden_size, bias=bias)}


def patch_coordinates(tile: Tile, side: int) -> NDArray[np.int32]:
    """Return the row and the column of each patch, as [2, patch]."""
    grid = np.indices((tile.rows, tile.columns), dtype=np.int32)
    return grid.reshape(2, -1, side, tile.columns // side, side).swapaxes(2, 3).reshape(2, -1)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.proj = nn.Linear(config.hidden_size, config.hidden_size)

    def __call__(self, x: mx.array, coordinates: mx.array, windows: Windows = ONE_WINDOW) -> mx.array:
        heads = self._config.num_heads
        size = x.shape[-1] // heads
        projected = self.qkv(x).reshape(len(x), 3 * heads, size)
        turned = self._rotate(projected[:, : 2 * heads], coordinates)
        queries = turned[:, :heads]
        keys = turned[:, heads:]
        values = projected[:, 2 * heads :]
        outputs = [attend(queries[run], keys[run], values[run], size**-0.5, count) for run, count in windows]
        output: mx.array = self.proj(mx.concatenate(outputs))
        return output

    def _rotate(self, x: mx.array, coordinates: mx.array) -> mx.array:
        """Turn the first half of each head's pairs by the patch's row, and the second half by its column."""
        periods = rope_periods(x.shape[-1] // 2, self._config.rope_parameters["rope_theta"])
        still = mx.full(periods.shape, math.inf)
        x = rotate(x, coordinates[0], mx.concatenate([periods, still]))
        return rotate(x, coordinates[1], mx.concatenate([still, periods]))
