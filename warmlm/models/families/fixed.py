"""Refuses a configuration that states another value for a setting that mlx-lm has built in."""

import dataclasses
import json
import sys

from mlx import nn
from mlx_lm.models import activations, switch_layers

from warmlm.errors import StartupError
from warmlm.json_types import JsonObject
from warmlm.models.families.patching import modules_with

_SILU = ("silu", "swish", "swiglu")
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
_GEMMA: dict[str, tuple[object, ...]] = {"hidden_activation": _GELU}
# By family: each setting, with the values that mlx-lm supports. A setting may also be null or absent.
_FIXED: dict[str, dict[str, tuple[object, ...]]] = {
    "deepseek_v2": {"rope_type": ("yarn",)},
    "falcon_h1": {"attention_in_multiplier": (1,)},
    "falcon_mamba": {"layer_norm_epsilon": (1e-5,)},
    "gemma": {"hidden_act": _GELU},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA | {"use_bidirectional_attention": (False,)},
    "gemma3n": _GEMMA,
    "gemma4": _GEMMA,
    "gpt2": {"activation_function": _GELU, "scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)},
    "gpt_bigcode": {"activation_function": _GELU, "scale_attn_weights": (True,), "multi_query": (True,)},
    "gpt_neox": {"hidden_act": _GELU},
    "gpt_oss": {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)},
    "gptj": {"activation_function": _GELU},
    "mamba": {"layer_norm_epsilon": (1e-5,)},
    "mamba2": {"layer_norm_epsilon": (1e-5,)},
    "minicpm3": {"rope_type": ("longrope",)},
    "nemotron": {"hidden_act": ("relu2",)},
    "nemotron_h": {"hidden_act": (*_SILU, "relu2"), "mamba_hidden_act": _SILU, "mlp_hidden_act": ("relu2",)},
    "olmoe": {"clip_qkv": (None,)},
    "phi": {"hidden_act": _GELU},
    "qwen2_moe": {"norm_topk_prob": (False,)},
    "recurrent_gemma": _GEMMA | {"rope_theta": (10000,), "partial_rotary_factor": (0.5,)},
    "starcoder2": {"hidden_act": _GELU},
}
_PLAIN_TYPES = {bool: "true or false", int: "a whole number", float: "a number"}


def require_fixed_settings(model: nn.Module, family: str, config: JsonObject) -> None:
    """Raise `StartupError` if the model would ignore or misread a setting. `config` is the language model's."""
    config = config | {"rope_type": (config.get("rope_scaling") or {}).get("type")}
    fixed = _FIXED.get(family, {})
    if _uses_swiglu(model):
        fixed = {"hidden_act": _SILU, **fixed}
    for key, allowed in fixed.items():
        if config.get(key) is not None and config[key] not in allowed:
            raise StartupError(
                f"config.json has {key}: {json.dumps(config[key])[:60]}, and mlx-lm computes {family} models only with "
                f"{json.dumps(allowed[0])}; correct it if it is a mistake, or pick another model."
            )
    for module in modules_with(model, "args"):
        _refuse_text_for_numbers(module.args)


def _uses_swiglu(model: nn.Module) -> bool:
    """Return whether the family's code has SwiGLU built in."""
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()} - {activations, switch_layers}
    in_experts = any(type(module) is switch_layers.SwiGLU for module in model.modules())
    return in_experts or any(hasattr(source, "swiglu") for source in sources)


def _refuse_text_for_numbers(args: object) -> None:
    """mlx-lm checks no types, so it would take "no" for true."""
    for field in dataclasses.fields(args) if dataclasses.is_dataclass(args) else ():
        value = getattr(args, field.name)
        wanted = next((words for kind, words in _PLAIN_TYPES.items() if field.type in (kind, kind | None)), None)
        if wanted and isinstance(value, str) and value != field.default:
            raise StartupError(f"config.json has {field.name}: {json.dumps(value)[:60]}; make it {wanted}.")
