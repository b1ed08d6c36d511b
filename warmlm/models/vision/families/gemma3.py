"""Describes Gemma 3, which scales a picture to one square and lets its tokens attend to each other both ways."""

import math

import mlx.core as mx
from mlx import nn
from PIL import Image

from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.vision.families.siglip import Siglip, cut_patches
from warmlm.models.vision.family import Config, Family, Prepared, Tile
from warmlm.models.vision.layers import average_pool


class Gemma3(Family):
    margin = "\n\n"
    bidirectional = "all"
    prefixes = (("vision_tower.vision_model.", "tower."), ("vision_tower.", "tower."), ("multi_modal_projector.", ""))
    processor_class = "Gemma3ImageProcessorPil"

    def __init__(self, checkpoint: FolderCheckpoint, config: Config) -> None:
        super().__init__(checkpoint, config)
        self.placeholder = self.config.image_token_index
        self.marker = self.config.boi_token_index

    def prepare(self, picture: Image.Image, low_detail: bool) -> Prepared:
        config = self.config
        pixels = self._process([picture], do_pan_and_scan=False)["pixel_values"][0]
        tokens = [config.boi_token_index, *[self.placeholder] * config.mm_tokens_per_image, config.eoi_token_index]
        return Prepared([cut_patches(pixels, config.vision_config.patch_size)], tokens)

    def new_encoder(self) -> nn.Module:
        return _Encoder(self.config)


class _Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        vision = config.vision_config
        self._tokens_a_side = math.isqrt(config.mm_tokens_per_image)
        self.tower = Siglip(vision)
        self.mm_soft_emb_norm = nn.RMSNorm(vision.hidden_size, vision.layer_norm_eps)
        self.mm_input_projection_weight = mx.zeros((vision.hidden_size, config.text_config.hidden_size))

    def __call__(self, tile: Tile) -> mx.array:
        pooled = average_pool(self.tower(tile), tile.rows, tile.columns, tile.rows // self._tokens_a_side)
        norm = self.mm_soft_emb_norm
        normed = mx.fast.rms_norm(pooled, 1 + norm.weight.astype(mx.float32), norm.eps)  # Gemma stores the scale less 1
        embeddings = normed @ self.mm_input_projection_weight
        # mlx-lm multiplies every input embedding by this, and an image's should not be.
        return embeddings / mx.array(embeddings.shape[-1] ** 0.5, mx.bfloat16)
