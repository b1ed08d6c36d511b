"""Rewrites a configuration, as any version of transformers saves it, into the keys that mlx-lm reads.

mlx-lm's classes ignore a key that they do not know and fall back to a default, so a renamed key gives a wrong model
and no error. tests/models/test_families.py checks the result against transformers' logits.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from warmlm.json_types import JsonObject
from warmlm.models.families.defaults import DEFAULTS

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")

_ROPE_VALUES = ("rope_theta", "partial_rotary_factor")
_TEXT_ONLY_TYPES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
_GRANITE_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_NUMBER = re.compile(r"[+-]?(\d{1,20}(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}
_TEXT_KEYS = re.compile(r"version|name|path|label|enum|stop_strings")  # digits in these are text
_POSITIVE_KEYS = ("rope_theta", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")


def normalize(stated: JsonObject, overrides: Mapping[str, object]) -> JsonObject:
    """Return a normalised copy of the configuration. An override wins, under an old key or a new one."""
    config: JsonObject = unquoted({**stated, **overrides})
    if "rope_parameters" in overrides:
        for key in {"rope_scaling", *_ROPE_VALUES} - overrides.keys():
            config.pop(key, None)
    else:
        _override_rope(config, [key for key in _ROPE_VALUES if key in overrides])
    config["model_type"] = _TEXT_ONLY_TYPES.get(config.get("model_type", ""), config.get("model_type"))
    _normalize_text_model(config, config["model_type"])
    text = config.get("text_config")
    if text:
        _normalize_text_model(text, text.get("model_type") or config["model_type"])
        if "vocab_size" in text:
            config.setdefault("vocab_size", text["vocab_size"])  # mlx-lm's Gemma wrappers read it only from the top
    return config


def with_output_layer(config: JsonObject, tensor_names: Collection[str]) -> JsonObject:
    """Return the configuration with `tie_word_embeddings` settled by the tensors, where it is unstated or ambiguous.

    mlx-lm's default drops a stored output layer, and a multimodal configuration may state both values at once.
    """
    has_own_head = any(name.endswith("lm_head.weight") for name in tensor_names)
    key = "tie_word_embeddings"
    text = config.get("text_config")
    if not text:
        return config | {key: False} if has_own_head and key not in config else config
    stated = {level[key] for level in (config, text) if level.get(key) is not None}
    tied = stated.pop() if len(stated) == 1 else not has_own_head
    return config | {"text_config": text | {key: tied}}


def unquoted(value: Any) -> Any:
    """Copy a JSON value, converting the numbers and booleans that were written as strings.

    People quote them when they edit a file, and transformers writes infinity as {"__float__": "Infinity"}.
    """
    if isinstance(value, str):
        text = value.strip().lower()
        if _NUMBER.fullmatch(text):
            return int(text) if text.lstrip("+-").isdigit() else float(text)
        return _WORDS.get(text, value)
    if isinstance(value, list):
        return [unquoted(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: copy.deepcopy(each) if _TEXT_KEYS.search(key) else unquoted(each) for key, each in value.items()}


def _override_rope(config: JsonObject, keys: list[str]) -> None:
    """Write top-level overrides into the sets of RoPE's settings too, since those would win."""
    parameters: JsonObject = config.get("rope_parameters") or {}
    for rope in (parameters.get("full_attention") or parameters, config.get("rope_scaling") or {}):
        rope.update({key: config[key] for key in keys if key in rope})


def _normalize_text_model(config: JsonObject, model_type: str) -> None:
    """transformers 5 gathers RoPE's settings in `rope_parameters`, and some families have a set for each layer type."""
    family = str(model_type).removesuffix("_text")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not any(isinstance(value, dict) for value in rope.values()):
        _spread_rope(config, rope)
    for rule in _RULES.get(family, ()):
        rule(config)
    if not config.get("text_config"):
        for key, default in DEFAULTS.get(family, {}).items():
            config.setdefault(key, default)
    _check_numbers(config)


def _check_numbers(config: JsonObject) -> None:
    """mlx-lm checks nothing, and a model with one of these values would load and write nonsense."""
    numbers = {key: config.get(key) for key in _POSITIVE_KEYS}
    numbers["rope_scaling.factor"] = (config.get("rope_scaling") or {}).get("factor")
    for key, value in numbers.items():
        is_positive = isinstance(value, int | float) and 0 < value < math.inf
        if not (is_positive or value is None or isinstance(value, list)):  # a list has a value for each layer
            raise ValueError(f"config.json has {key}: {json.dumps(value)[:60]}; make it a number above 0")
    for key in (*CONTEXT_KEYS, "sliding_window"):
        value = config.get(key)
        if isinstance(value, float) and value.is_integer():
            config[key] = int(value)
        elif isinstance(value, str | float):
            raise ValueError(f"config.json has {key}: {json.dumps(value)[:60]}; make it a whole number of tokens")


def _spread_rope(config: JsonObject, rope: JsonObject) -> None:
    """Write a set of RoPE's settings to the top level. Of two values, the one that transformers takes wins."""
    scaling = config.get("rope_scaling") or rope
    for key in _ROPE_VALUES:
        stated = [source[key] for source in (scaling, config, rope) if source.get(key) is not None]
        if stated:
            config[key] = stated[0]
        if rope.get(key) is not None:
            rope[key] = config[key]  # some families read it from here

    rope_type = scaling.get("rope_type") or scaling.get("type") or "default"
    if rope_type == "default":
        config.setdefault("rope_scaling", None)
        return
    scaling = {key: value for key, value in scaling.items() if key not in _ROPE_VALUES and value is not None}
    scaling.setdefault("type", rope_type)
    context = config.get("max_position_embeddings")
    if "long_factor" in scaling:  # the first Phi-3 files call LongRoPE "su" or "yarn"
        key = "original_max_position_embeddings"
        config[key] = config.get(key) or scaling.get(key) or context
        scaling |= {"type": "longrope", "rope_type": "longrope", key: config[key]}
    elif rope_type == "yarn":
        trained = config.get("original_max_position_embeddings") or context
        if trained:
            scaling.setdefault("original_max_position_embeddings", trained)
        if "factor" not in scaling:
            scaling["factor"] = context / scaling["original_max_position_embeddings"]
    config["rope_scaling"] = scaling


def _period(config: JsonObject) -> int | None:
    """Return after how many layers full attention recurs, which is all that these families can express."""
    layer_types = config.get("layer_types") or []
    if "full_attention" not in layer_types:
        return None
    period: int = layer_types.index("full_attention") + 1
    if any((kind == "full_attention") != ((index + 1) % period == 0) for index, kind in enumerate(layer_types)):
        raise ValueError("its layer_types do not repeat, and mlx-lm runs this family only with a pattern that does")
    return period


def _sliding_pattern(config: JsonObject) -> None:
    period = _period(config) or config.get("_sliding_window_pattern")
    if period:
        config.setdefault("sliding_window_pattern", period)


def _attention_interval(config: JsonObject) -> None:
    period = _period(config)
    if period:
        config.setdefault("full_attention_interval", period)


def _expert_count(config: JsonObject) -> None:
    if "num_local_experts" in config:
        config.setdefault("num_experts", config["num_local_experts"])


def _rope_by_layer_type(config: JsonObject) -> None:
    rope = config.get("rope_parameters") or {}
    if "full_attention" in rope:
        _spread_rope(config, rope["full_attention"])
    if "sliding_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]


def _gemma_3(config: JsonObject) -> None:
    if not config.get("text_config"):
        config.setdefault("max_position_embeddings", 131072)  # the larger models leave out transformers' default


def _exaone_4(config: JsonObject) -> None:
    layer_types = config.get("layer_types") or []
    if {"sliding_attention", "full_attention"} <= set(layer_types):
        config["sliding_window_pattern"] = "".join("G" if kind == "full_attention" else "L" for kind in layer_types)


def _rotary_dim(config: JsonObject) -> None:
    if config.get("partial_rotary_factor") and config.get("head_dim"):
        config["rotary_dim"] = int(config["head_dim"] * config["partial_rotary_factor"])


def _gemma_4(config: JsonObject) -> None:
    """transformers lists the full-attention layers' sizes in `per_layer_config`, and mlx-lm reads `global_` keys."""
    for layer in (config.get("per_layer_config") or {}).values():
        if "head_dim" in layer:
            config.setdefault("global_head_dim", layer["head_dim"])
        if "num_key_value_heads" in layer:
            config.setdefault("num_global_key_value_heads", layer["num_key_value_heads"])


def _granite_hybrid(config: JsonObject) -> None:
    config["layer_types"] = [_GRANITE_LAYER_TYPES.get(kind, kind) for kind in config["layer_types"]]
    config.setdefault("time_step_limit", [0.0, math.inf])


def _lfm2(config: JsonObject) -> None:
    config.setdefault("block_dim", config["hidden_size"])


def _dense_layers(config: JsonObject) -> None:
    if "mlp_layer_types" in config:
        config.setdefault("first_k_dense_replace", config["mlp_layer_types"].count("dense"))


# What else each family needs, by its model type without "_text".
_RULES: dict[str, tuple[Callable[[JsonObject], None], ...]] = {
    "cohere2": (_sliding_pattern,),
    "exaone4": (_exaone_4,),
    "gemma3": (_sliding_pattern, _rope_by_layer_type, _gemma_3),
    "gemma3n": (_rope_by_layer_type,),
    "gemma4": (_gemma_4,),
    "gemma4_unified": (_gemma_4,),
    "glm4_moe_lite": (_dense_layers,),
    "granitemoehybrid": (_granite_hybrid,),
    "lfm2": (_lfm2,),
    "minimax_m2": (_rotary_dim,),
    "olmo3": (_rope_by_layer_type,),
    "qwen3_5": (_attention_interval,),
    "qwen3_5_moe": (_attention_interval,),
    "qwen3_moe": (_expert_count,),
    "qwen3_next": (_attention_interval,),
    "qwen3_vl_moe": (_expert_count,),
}
