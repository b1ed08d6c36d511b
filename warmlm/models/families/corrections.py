"""Corrects mlx-lm's models where they ignore a setting that transformers honours, whatever its config key.

A correction finds its modules by their attributes, so `upstream.FAMILY_NAMES` must list those.
"""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn

from warmlm.json_types import JsonObject
from warmlm.models.families import blocks, rope, windows
from warmlm.models.families.fixed import require_fixed_settings
from warmlm.models.families.patching import mix_in, modules_with


def correct(model: nn.Module, config: JsonObject) -> None:
    """Change a newly built model in place, or raise if it can't be right. `config` is the normalised configuration."""
    family, text = language_model_of(config)
    require_fixed_settings(model, family, text)
    if family in _CORRECTIONS:
        _CORRECTIONS[family](model, text)
    rope.apply_scaling(model, text)
    windows.apply_window(model, family, text)


def fit_to_context(model: nn.Module, config: JsonObject, context: int) -> None:
    """Make the corrections that depend on how long a context is served."""
    family, text = language_model_of(config)
    rope.choose_long_rope(model, text, context)
    windows.require_window(model, family, text, context)


def language_model_of(config: JsonObject) -> tuple[str, JsonObject]:
    """Return the language model's family and its part of the configuration."""
    text = config.get("text_config") or config
    return str(text.get("model_type") or config["model_type"]).removesuffix("_text"), text


def _rope_pairs(model: nn.Module, config: JsonObject) -> None:
    if config.get("rope_interleave") is False:
        for attention in modules_with(model, "rope"):
            attention.rope.traditional = False


def _ernie_moe(model: nn.Module, config: JsonObject) -> None:
    for block in modules_with(model, "switch_mlp"):
        block.selection_bias = mx.zeros(len(block.gate.weight))
        mix_in(block, blocks.ErnieExperts)


def _falcon_h1(model: nn.Module, config: JsonObject) -> None:
    """mlx-lm folds the multipliers into the weights, but misses `key_multiplier` through a wrong name."""
    for attention in modules_with(model, "k_proj"):
        attention.scale *= config["key_multiplier"]
    for norm in modules_with(model, "variance_epsilon"):
        if norm.n_groups > 1:
            norm.eps = norm.variance_epsilon
            mix_in(norm, blocks.GroupedGatedNorm)


def _gemma(model: nn.Module, config: JsonObject) -> None:
    for mlp in modules_with(model, "gate_proj"):
        mix_in(mlp, blocks.GatedTanhGeluMLP)


def _gemma_3(model: nn.Module, config: JsonObject) -> None:
    if config.get("final_logit_softcapping"):
        model.soft_cap = config["final_logit_softcapping"]
        mix_in(model, blocks.SoftCappedLogits)


def _glm(model: nn.Module, config: JsonObject) -> None:
    for attention in modules_with(model, "rope"):
        attention.rope.dims = int(attention.head_dim * config["partial_rotary_factor"])


def _glm_latent(model: nn.Module, config: JsonObject) -> None:
    _rope_pairs(model, config)
    for attention in modules_with(model, "kv_a_layernorm"):
        for norm in modules_with(attention, "eps"):
            norm.eps = 1e-6  # transformers gives `rms_norm_eps` only to the norms between blocks


def _jamba(model: nn.Module, config: JsonObject) -> None:
    for block in modules_with(model, "router"):
        mix_in(block, blocks.JambaExperts)


def _mamba2(model: nn.Module, config: JsonObject) -> None:
    for mixer in modules_with(model, "n_groups"):
        if mixer.n_groups > 1:
            mixer.norm.n_groups = mixer.n_groups
            mixer.norm.norm_before_gate = False
            mix_in(mixer.norm, blocks.GroupedGatedNorm)


def _minicpm3(model: nn.Module, config: JsonObject) -> None:
    if "lm_head" not in model:  # mlx-lm scales the logits only with an output layer that is not tied
        model.logit_divisor = config["hidden_size"] / config["dim_model_base"]
        mix_in(model, blocks.DividedLogits)


def _recurrent_gemma(model: nn.Module, config: JsonObject) -> None:
    for norm in modules_with(model, "eps"):
        norm.eps = config["rms_norm_eps"]


def _starcoder(model: nn.Module, config: JsonObject) -> None:
    if config.get("hidden_act", config.get("activation_function")) != "gelu":
        for mlp in modules_with(model, "c_fc"):
            mix_in(mlp, blocks.TanhGeluMLP)


_CORRECTIONS: dict[str, Callable[[nn.Module, JsonObject], None]] = {
    "deepseek_v3": _rope_pairs,
    "ernie4_5_moe": _ernie_moe,
    "falcon_h1": _falcon_h1,
    "gemma": _gemma,
    "gemma3": _gemma_3,
    "glm": _glm,
    "glm4_moe_lite": _glm_latent,
    "gpt_bigcode": _starcoder,
    "granitemoehybrid": _mamba2,
    "jamba": _jamba,
    "mamba2": _mamba2,
    "minicpm3": _minicpm3,
    "recurrent_gemma": _recurrent_gemma,
    "starcoder2": _starcoder,
}
