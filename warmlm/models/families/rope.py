"""Gives mlx-lm's models the RoPE scaling that transformers computes from the same configuration."""

import math

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.rope_utils import SuScaledRoPE, YarnRoPE, initialize_rope

from warmlm import upstream
from warmlm.json_types import JsonObject

_SCALED_TYPES = ("linear", "llama3", "longrope", "yarn")
_NO_LONG_ROPE = "it has no LongRoPE for this family, and the config's rope_scaling asks for that"


def apply_scaling(model: nn.Module, config: JsonObject) -> None:
    """Change a newly built model in place. `config` is the language model's."""
    scaling = config.get("rope_scaling") or {}
    if scaling.get("type") == "longrope" and config.get("kv_lora_rank") and config.get("model_type") != "minicpm3":
        raise ValueError(_NO_LONG_ROPE)  # latent attention needs interleaved pairs, which mlx-lm's LongRoPE lacks
    if scaling.get("type") in _SCALED_TYPES:
        _add_scaling(model, scaling, config.get("max_position_embeddings"))
    if scaling.get("type") == "yarn":
        _complete_yarn(model, scaling, config.get("rope_theta"))


def choose_long_rope(model: nn.Module, config: JsonObject, context: int) -> None:
    """Give LongRoPE its short factors if the context that is served is within the trained one, or else its long ones.

    transformers switches as a sequence grows, which would make every cached key wrong. llama.cpp chooses as we do.
    """
    scaling = config.get("rope_scaling") or {}
    if scaling.get("type") != "longrope":
        return
    trained = scaling["original_max_position_embeddings"]
    length = "short" if context <= trained else "long"
    stretch = scaling.get("factor") or config.get("max_position_embeddings", trained) / trained
    usual_scale = math.sqrt(1 + math.log(stretch) / math.log(trained)) if stretch > 1 else 1.0
    stated_scale = scaling.get(f"{length}_mscale" if config.get("model_type") == "phimoe" else "attention_factor")
    for rope in model.modules():
        if type(rope) is not SuScaledRoPE:
            continue
        upstream.set_long_rope_scale(rope, stated_scale or usual_scale)
        if length == "short":
            periods = config.get("rope_theta", 10000.0) ** (mx.arange(0, rope.dim, 2, dtype=mx.float32) / rope.dim)
            upstream.set_rope_periods(rope, mx.array(scaling["short_factor"], mx.float32) * periods)
            rope.has_short_factors = True  # the disk cache keeps the KV of each set of factors apart


def _add_scaling(model: nn.Module, scaling: JsonObject, context: int | None) -> None:
    """Some families, such as Qwen3's mixture of experts, build plain RoPE whatever `rope_scaling` says."""
    layers = [module for module in model.modules() if isinstance(module.get("rope"), nn.Module)]
    if not layers and any(map(_is_plain, model.modules())):
        raise upstream.UnsupportedVersion("mlx-lm", "`rope` attribute to scale in this family's attention")
    if not all(_is_plain(layer.rope) for layer in layers):
        return
    for layer in layers:
        plain = layer.rope
        if scaling["type"] == "longrope" and plain.traditional:
            raise ValueError(_NO_LONG_ROPE)
        layer.rope = initialize_rope(plain.dims, plain.base, plain.traditional, scaling, context)


def _is_plain(module: nn.Module) -> bool:
    return type(module) is nn.RoPE and module.scale == 1


def _complete_yarn(model: nn.Module, scaling: JsonObject, base: float | None) -> None:
    """mlx-lm's YaRN lacks `attention_factor`, and `truncate: false`, which gpt-oss sets."""
    for rope in filter(upstream.is_yarn, model.modules()):
        if "attention_factor" in scaling:
            rope.mscale = scaling["attention_factor"]
        elif not (scaling.get("mscale") and scaling.get("mscale_all_dim")):  # transformers reads both or neither
            rope.mscale = 0.1 * math.log(max(scaling["factor"], 1)) + 1.0
        if type(rope) is YarnRoPE and base and scaling.get("truncate") is False:
            upstream.set_rope_periods(rope, _untruncated_yarn_periods(rope.dims, base, scaling))


def _untruncated_yarn_periods(dims: int, base: float, scaling: JsonObject) -> mx.array:
    """Return the inverse frequency of each pair of dimensions, as `mx.fast.rope` takes them."""

    def pair_that_turns(times: float) -> float:
        period = scaling["original_max_position_embeddings"] / (times * 2 * math.pi)
        return dims * math.log(period) / (2 * math.log(base))

    first = max(pair_that_turns(scaling.get("beta_fast", 32)), 0)
    last = min(pair_that_turns(scaling.get("beta_slow", 1)), dims - 1)
    pairs = np.arange(dims // 2)
    interpolated = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
    frequencies = base ** (-2 * pairs / dims) * (1 - interpolated + interpolated / scaling["factor"])
    return mx.array((1 / frequencies).astype(np.float32))
