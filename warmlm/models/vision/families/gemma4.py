"""Describes Gemma 4, which scales a picture to a budget of patches and keeps its aspect ratio."""

import math

import mlx.core as mx
import numpy as np
from mlx import nn
from PIL import Image

from warmlm.models.checkpoint.safetensors import FolderCheckpoint
from warmlm.models.vision.family import Config, Family, Prepared, Tile
from warmlm.models.vision.layers import activation, attend, average_pool, rope_periods, rotate

_LOW_DETAIL_TOKENS = 70  # the smallest budget that it was trained with


class Gemma4(Family):
    prefixes = (("vision_tower.", ""), ("embed_vision.", ""))
    processor_class = "Gemma4ImageProcessorPil"

    def __init__(self, checkpoint: FolderCheckpoint, config: Config) -> None:
        super().__init__(checkpoint, config)
        self.marker = self.config.image_token_id
        # An image's tokens get the padding token's per-layer embeddings, so that is what stands in the prompt.
        self.placeholder = self.config.text_config.pad_token_id
        if self.config.text_config.use_bidirectional_attention == "vision":  # the small models stay causal
            self.bidirectional = "sliding"

    def prepare(self, picture: Image.Image, low_detail: bool) -> Prepared:
        options = {"max_soft_tokens": _LOW_DETAIL_TOKENS} if low_detail else {}
        output = self._process([picture], **options)
        last_column, last_row = output["image_position_ids"][0].max(axis=0).tolist()
        count = (last_row + 1) * (last_column + 1)  # the patches after these are padding
        tile = Tile(output["pixel_values"][0][:count], last_row + 1, last_column + 1)
        placeholders = [self.placeholder] * int(output["num_soft_tokens_per_image"][0])
        return Prepared([tile], [self.config.boi_token_id, *placeholders, self.config.eoi_token_id])

    def new_encoder(self) -> nn.Module:
        return _Encoder(self.config.vision_config, self.config.text_config.hidden_size)


class _Encoder(nn.Module):
    def __init__(self, config: Config, text_width: int) -> None:
        super().__init__()
        self._config = config
        width = config.hidden_size
        self.patch_embedder = {
            "input_proj": nn.Linear(3 * config.patch_size**2, width, bias=False),
            "position_embedding_table": mx.zeros((2, config.position_embedding_size, width)),
        }
        self.encoder = {"layers": [_Layer(config) for _ in range(config.num_hidden_layers)]}
        if config.standardize:
            self.std_bias = mx.zeros(width)
            self.std_scale = mx.zeros(width)
        self.embedding_projection = nn.Linear(width, text_width, bias=False)

    def __call__(self, tile: Tile) -> mx.array:
        config = self._config
        rows, columns = np.divmod(np.arange(len(tile.patches), dtype=np.int32), tile.columns)
        table = self.patch_embedder["position_embedding_table"]
        x = self.patch_embedder["input_proj"](mx.array(2 * tile.patches - 1).astype(table.dtype))
        x = x + (table[0, mx.array(columns)] + table[1, mx.array(rows)])
        positions = mx.array(np.stack([columns, rows], axis=1).reshape(-1))
        for layer in self.encoder["layers"]:
            x = layer(x, positions)
        pooled = average_pool(x, tile.rows, tile.columns, config.pooling_kernel_size) * config.hidden_size**0.5
        if config.standardize:
            pooled = (pooled - self.std_bias) * self.std_scale
        embeddings: mx.array = self.embedding_projection(mx.fast.rms_norm(pooled, None, config.rms_norm_eps))
        # mlx-lm multiplies every input embedding by this, and an image's should not be.
        return embeddings / math.sqrt(embeddings.shape[-1])


class _Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._activate = activation(config.hidden_activation)
        width = config.hidden_size
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.mlp = {
            "gate_proj": _ClippedLinear(config, width, config.intermediate_size),
            "up_proj": _ClippedLinear(config, width, config.intermediate_size),
            "down_proj": _ClippedLinear(config, config.intermediate_size, width),
        }
        self.post_feedforward_layernorm = nn.RMSNorm(width, config.rms_norm_eps)

    def __call__(self, x: mx.array, positions: mx.array) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), positions))
        normed = self.pre_feedforward_layernorm(x)
        gated = self._activate(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        update: mx.array = self.post_feedforward_layernorm(self.mlp["down_proj"](gated))
        return x + update


class _Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.q_proj = _ClippedLinear(config, config.hidden_size, query_width)
        self.k_proj = _ClippedLinear(config, config.hidden_size, key_width)
        self.v_proj = _ClippedLinear(config, config.hidden_size, key_width)
        self.o_proj = _ClippedLinear(config, query_width, config.hidden_size)
        self.q_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def __call__(self, x: mx.array, positions: mx.array) -> mx.array:
        by_head = (len(x), -1, self._config.head_dim)
        queries = self._rotate(self.q_norm(self.q_proj(x).reshape(by_head)), positions)
        keys = self._rotate(self.k_norm(self.k_proj(x).reshape(by_head)), positions)
        values = mx.fast.rms_norm(self.v_proj(x).reshape(by_head), None, self._config.rms_norm_eps)
        return self.o_proj(attend(queries, keys, values, scale=1.0))

    def _rotate(self, x: mx.array, positions: mx.array) -> mx.array:
        """Turn the first half of each head by the patch's column, and the second half by its row."""
        count, heads, size = x.shape
        halves = x.reshape(count, heads, 2, -1).swapaxes(1, 2).reshape(2 * count, heads, -1)
        turned = rotate(halves, positions, rope_periods(size // 2, self._config.rope_parameters["rope_theta"]))
        return turned.reshape(count, 2, heads, -1).swapaxes(1, 2).reshape(x.shape)


class _ClippedLinear(nn.Module):
    """A linear layer whose input and output some checkpoints bound."""

    def __init__(self, config: Config, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        if config.use_clipped_linears:
            for name in ("input_min", "input_max", "output_min", "output_max"):
                self[name] = mx.zeros(())

    def __call__(self, x: mx.array) -> mx.array:
        if "input_min" not in self:
            return self.linear(x)  # type: ignore[no-any-return]
        output = self.linear(mx.clip(x, self.input_min, self.input_max))
        return mx.clip(output, self.output_min, self.output_max)
