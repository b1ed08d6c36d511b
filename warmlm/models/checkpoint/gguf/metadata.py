"""Translates a GGUF file's metadata into the configuration that transformers would have saved."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.gguf.header import TensorInfo

# The keys that mean the same in every architecture that has them.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
}
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_attn_factor": "attention_factor",
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SIGMOID_GATING = 2


@dataclass
class Source:
    """What a file's header lists, from which a configuration is made."""

    architecture: str
    keys: JsonObject  # the architecture's own metadata, without its prefix
    metadata: JsonObject  # all of it, with the tokenizer's
    tensors: dict[str, TensorInfo]

    def has(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def by_layer(self, key: str, layers: int) -> list[int]:
        """Return a value that may be stated once, or for each layer."""
        value = self.keys[key]
        return value[:layers] if isinstance(value, list) else [value] * layers

    def floats(self, name: str) -> list[float]:
        info = self.tensors[name]
        if info.type != "F32" or info.nbytes > 2**16:
            raise ValueError(f"{name} is not a short list of floats")
        return [float(each) for each in np.fromfile(info.path, np.float32, info.nbytes // 4, offset=info.offset)]


Rule = Callable[[Source, JsonObject], None]  # adds what is particular to an architecture


def common_config(source: Source) -> JsonObject:
    keys = source.keys
    layers = keys["block_count"] - keys.get("nextn_predict_layers", 0)
    if not 0 < layers <= len(source.tensors):
        raise ValueError(f"it states {layers} layers")
    config = {ours: keys[theirs] for theirs, ours in _KEYS.items() if theirs in keys}
    heads = max(source.by_layer("attention.head_count", layers))
    has_kv_heads = "attention.head_count_kv" in keys
    config |= {
        "num_hidden_layers": layers,
        "vocab_size": source.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in source.tensors,
        "intermediate_size": source.by_layer("feed_forward_length", layers)[0] if "feed_forward_length" in keys else 0,
        "num_attention_heads": heads,
        "num_key_value_heads": max(source.by_layer("attention.head_count_kv", layers)) if has_kv_heads else heads,
        "head_dim": keys.get("attention.key_length", keys["embedding_length"] // heads),
        "attention_bias": source.has("attn_q.bias"),
        "mlp_bias": source.has("ffn_up.bias"),
        "num_experts": keys.get("expert_count", 0),
        "num_local_experts": keys.get("expert_count", 0),
        "rope_theta": keys.get("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(keys),
    }
    return config


def generation_config(metadata: JsonObject) -> JsonObject:
    """Return the sampling options, the end tokens and the banned tokens that the file states."""
    stated = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING_KEYS.items()}
    config = {name: round(value, 6) for name, value in stated.items() if value is not None}
    if "tokenizer.ggml.suppress_tokens" in metadata:
        config["suppress_tokens"] = metadata["tokenizer.ggml.suppress_tokens"]
    return config | {"eos_token_id": _end_tokens(metadata)}


def _end_tokens(metadata: JsonObject) -> list[int]:
    """Return the ids that the file's keys give to the ends of a text, a turn, a message and a file of code."""
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    stated = [metadata.get(f"tokenizer.ggml.{role}_token_id", -1) for role in _END_ROLES]
    return [each for each in (*stated, *metadata.get("tokenizer.ggml.eos_token_ids", ())) if 0 <= each < len(tokens)]


def _rope_scaling(keys: JsonObject) -> JsonObject | None:
    rope_type = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    if rope_type in ("none", "longrope") or not factor:
        return None
    stated = {ours: keys.get(f"rope.scaling.{theirs}") for theirs, ours in _YARN_KEYS.items()}
    return {"rope_type": rope_type, "factor": factor} | {
        name: each for name, each in stated.items() if each is not None
    }


def _layer_types(is_full: list[bool], other: str, full: str = "full_attention") -> list[str]:
    return [full if each else other for each in is_full]


def _has_attention(source: Source, config: JsonObject) -> list[bool]:
    return [f"blk.{index}.attn_output.weight" in source.tensors for index in range(config["num_hidden_layers"])]


def _sliding_layer_types(source: Source, config: JsonObject, period: int) -> list[str]:
    """The pattern is a period, or says of each layer whether it slides."""
    layers = config["num_hidden_layers"]
    pattern = source.keys.get("attention.sliding_window_pattern", period)
    if isinstance(pattern, list):
        return _layer_types([not slides for slides in pattern[:layers]], "sliding_attention")
    return _layer_types([(index + 1) % pattern == 0 for index in range(layers)], "sliding_attention")


def llama(source: Source, config: JsonObject) -> None:
    if config["num_experts"]:
        config["model_type"] = "mixtral"


def smollm3(source: Source, config: JsonObject) -> None:
    config["no_rope_layers"] = source.keys.get("attention.rope_pattern")


def mistral3(source: Source, config: JsonObject) -> None:
    rope = config["rope_scaling"] or {"rope_type": "default"}
    if source.keys.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": source.keys["rope.scaling.yarn_log_multiplier"]}
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    beta = source.keys.get("attention.temperature_scale", 0.0)
    config["rope_parameters"] = rope | {"rope_theta": config["rope_theta"], "llama_4_scaling_beta": beta}


def phi3(source: Source, config: JsonObject) -> None:
    rotated = source.keys.get("rope.dimension_count", config["head_dim"])
    config["partial_rotary_factor"] = rotated / config["head_dim"]
    config["sliding_window"] = source.keys.get("attention.sliding_window") or None
    if "rope_factors_long.weight" in source.tensors:
        factors = {f"{name}_factor": source.floats(f"rope_factors_{name}.weight") for name in ("long", "short")}
        config["rope_scaling"] = {"rope_type": "longrope", **factors}
        config["original_max_position_embeddings"] = source.keys["rope.scaling.original_context_length"]


def qwen3_moe(source: Source, config: JsonObject) -> None:
    config |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}


def qwen3_5(source: Source, config: JsonObject) -> None:
    keys = source.keys
    rope = config["rope_scaling"] or {"rope_type": "default"}
    rotated = keys.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    config |= {
        "layer_types": _layer_types(_has_attention(source, config), "linear_attention"),
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": keys["ssm.time_step_rank"],
        "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length", 0),
        "rope_parameters": rope | {"rope_theta": config["rope_theta"], "partial_rotary_factor": rotated},
    }


def gemma2(source: Source, config: JsonObject) -> None:
    """No key gives the attention's scale. It is the head size, except in the 27B models, known by their depth."""
    is_27b = config["num_hidden_layers"] == (46 if config["model_type"] == "gemma2" else 62)
    by_width = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = by_width if is_27b else config["head_dim"]
    config["final_logit_softcapping"] = source.keys.get("final_logit_softcapping") or None
    config["sliding_window"] = source.keys.get("attention.sliding_window", 4096)


def gemma3(source: Source, config: JsonObject) -> None:
    gemma2(source, config)
    keys = source.keys
    window = keys.get("attention.sliding_window", 0)
    config |= {
        "sliding_window": window,
        "layer_types": _sliding_layer_types(source, config, 6 if window else 1),
        "rope_theta": keys.get("rope.freq_base", 1e6),
        "rope_local_base_freq": keys.get("rope.freq_base_swa", 1e4),
    }


def gemma4(source: Source, config: JsonObject) -> None:
    keys = source.keys
    layers = config["num_hidden_layers"]
    layer_types = _sliding_layer_types(source, config, 5)
    kv_heads = dict(zip(layer_types, source.by_layer("attention.head_count_kv", layers), strict=True))
    first_full = layer_types.index("full_attention")
    factors = source.floats("rope_freqs.weight")  # 1 for the pairs that turn, and a huge number for the others
    full_rope = {"rope_type": "proportional", "partial_rotary_factor": factors.count(1.0) / len(factors)}
    config |= {
        "layer_types": layer_types,
        "sliding_window": keys["attention.sliding_window"],
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys["attention.key_length"],
        "num_key_value_heads": kv_heads["sliding_attention"],
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in source.tensors,
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len(set(source.by_layer("feed_forward_length", layers))) > 1,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": source.tensors.get(
            "per_layer_token_embd.weight", source.tensors["token_embd.weight"]
        ).shape[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "enable_moe_block": bool(config["num_experts"]),
        "top_k_experts": config.get("num_experts_per_tok"),
        "rope_parameters": {
            "full_attention": full_rope | {"rope_theta": config["rope_theta"]},
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 1e4)},
        },
    }


def gpt_oss(source: Source, config: JsonObject) -> None:
    config["sliding_window"] = source.keys["attention.sliding_window"]
    config["layer_types"] = _sliding_layer_types(source, config, 2)
    if config["rope_scaling"]:
        config["rope_scaling"].setdefault("truncate", False)  # as the model was trained; few files say so


def lfm2(source: Source, config: JsonObject) -> None:
    config |= {
        "layer_types": _layer_types(_has_attention(source, config), "conv"),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": source.keys["shortconv.l_cache"],
        "conv_bias": False,
        "block_auto_adjust_ff_dim": False,  # the file states the adjusted width
        "block_multiple_of": 1,
        "block_ffn_dim_multiplier": 1.0,
        "num_dense_layers": source.keys.get("leading_dense_block_count", 0),
        "norm_topk_prob": True,
        "use_expert_bias": source.has("exp_probs_b.bias"),
    }


def granite(source: Source, config: JsonObject) -> None:
    config.setdefault("attention_multiplier", config["head_dim"] ** -0.5)
    for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling"):
        config.setdefault(name, 1.0)
    if config["model_type"] == "granite" and config["num_experts"]:
        config["model_type"] = "granitemoe"


def granite_hybrid(source: Source, config: JsonObject) -> None:
    granite(source, config)
    keys = source.keys
    config |= {
        "layer_types": _layer_types(_has_attention(source, config), "mamba", "attention"),
        "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": keys.get("expert_shared_feed_forward_length"),
        "mamba_n_heads": keys["ssm.time_step_rank"],
        "mamba_d_head": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "mamba_d_state": keys["ssm.state_size"],
        "mamba_d_conv": keys["ssm.conv_kernel"],
        "mamba_n_groups": keys["ssm.group_count"],
        "mamba_conv_bias": source.has("ssm_conv1d.bias"),
        "mamba_proj_bias": False,
    }
    if not config["num_experts"]:
        config["intermediate_size"] = config["shared_intermediate_size"] or config["intermediate_size"]


def deepseek(source: Source, config: JsonObject) -> None:
    """GLM-4.7-Flash and DeepSeek V3 share this architecture. V2, which has no routing bias, is not read."""
    keys = source.keys
    if not source.has("exp_probs_b.bias") or keys.get("expert_gating_func", _SIGMOID_GATING) != _SIGMOID_GATING:
        raise ValueError("it routes its experts as DeepSeek V2 does, and warmlm reads only the later kind")
    if config["rope_scaling"]:
        mscale = keys.get("rope.scaling.yarn_log_multiplier", 0.0) / 0.1
        config["rope_scaling"] |= {"mscale": mscale or 1.0, "mscale_all_dim": mscale}
        config["model_type"] = "deepseek_v3"
    suffix = "_mla" if "attention.key_length_mla" in keys else ""  # older files have a head's size in the plain keys
    config |= {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": keys.get("attention.q_lora_rank"),
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": keys["rope.dimension_count"],
        "qk_nope_head_dim": keys[f"attention.key_length{suffix}"] - keys["rope.dimension_count"],
        "v_head_dim": keys[f"attention.value_length{suffix}"],
        "first_k_dense_replace": keys["leading_dense_block_count"],
        "n_routed_experts": config["num_experts"],
        "n_shared_experts": keys["expert_shared_count"],
        "n_group": keys.get("expert_group_count", 1),
        "topk_group": keys.get("expert_group_used_count", 1),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", 1.0),
    }
