"""Corrects mlx-lm's models where they ignore a setting that transformers honours, and no spelling of it would help."""

import math

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.rope_utils import YarnRoPE, initialize_rope

from warmlm.models.files import Json

_SCALED_ROPE_TYPES = ("linear", "llama3", "yarn")


def correct(model: nn.Module, config: Json) -> None:
    """Change a newly built model in place. `config` is the normalised configuration."""
    text = config.get("text_config") or config
    scaling = text.get("rope_scaling") or {}
    if scaling.get("type") in _SCALED_ROPE_TYPES:
        _add_rope_scaling(model, scaling, text.get("max_position_embeddings"))
    if scaling.get("type") == "yarn":
        _complete_yarn(model, scaling, text.get("rope_theta"))
    if config["model_type"] == "mistral" and config.get("sliding_window") and not config.get("layer_types"):
        _slide_every_layer(model, config)


def _add_rope_scaling(model: nn.Module, scaling: Json, context: int | None) -> None:
    """Some families, such as Qwen3's mixture of experts, build plain RoPE whatever `rope_scaling` says."""
    layers = [module for module in model.modules() if isinstance(module.get("rope"), nn.Module)]
    if all(type(layer.rope) is nn.RoPE and layer.rope.scale == 1 for layer in layers):
        for layer in layers:
            layer.rope = initialize_rope(layer.rope.dims, layer.rope.base, layer.rope.traditional, scaling, context)


def _complete_yarn(model: nn.Module, scaling: Json, base: float | None) -> None:
    """mlx-lm's YaRN lacks `attention_factor`, and `truncate: false`, which gpt-oss sets."""
    for rope in model.modules():
        if type(rope) is not YarnRoPE:
            continue
        if "attention_factor" in scaling:
            rope.mscale = scaling["attention_factor"]
        if base and scaling.get("truncate") is False:
            rope._freqs = _untruncated_yarn_periods(rope.dims, base, scaling)


def _untruncated_yarn_periods(dims: int, base: float, scaling: Json) -> mx.array:
    """Return the positions for each radian, for each pair of dimensions, as `mx.fast.rope` takes them."""

    def pair_that_turns(times: float) -> float:
        period = scaling["original_max_position_embeddings"] / (times * 2 * math.pi)
        return dims * math.log(period) / (2 * math.log(base))

    first = max(pair_that_turns(scaling.get("beta_fast", 32)), 0)
    last = min(pair_that_turns(scaling.get("beta_slow", 1)), dims - 1)
    pairs = np.arange(dims // 2)
    interpolated = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
    frequencies = base ** (-2 * pairs / dims) * (1 - interpolated + interpolated / scaling["factor"])
    return mx.array((1 / frequencies).astype(np.float32))


def _slide_every_layer(model: nn.Module, config: Json) -> None:
    """The first Mistral models have a sliding window in every layer, which mlx-lm's `layer_types` can't express."""
    if config["sliding_window"] < config.get("max_position_embeddings", math.inf):
        model.model.swa_idx = 0
        for layer in model.model.layers:
            layer.use_sliding = True
