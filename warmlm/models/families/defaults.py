"""transformers' defaults, where mlx-lm has other ones or none. Importing this module is cheap."""

from warmlm.json_types import JsonObject

_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_VL_WINDOW = _QWEN_WINDOW | {"max_window_layers": 80}
_DEEPSEEK = {"routed_scaling_factor": 2.5}
_FALCON_SCALED = ("attention_out", "embedding", "key", "lm_head", "ssm_in", "ssm_out")

# By model type, without "_text". Sizes are left out, since a wrong size is caught by the tensors' shapes.
DEFAULTS: dict[str, JsonObject] = {
    "afmoe": {"route_scale": 1.0, "mup_enabled": False, "sliding_window": 1024},
    "bitnet": {"rope_theta": 5e5},
    "cohere": {"rope_theta": 5e5},
    "cohere2": {"rope_theta": 1e4},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "dots1": {"sliding_window": 4096, "max_window_layers": 62},
    "ernie4_5_moe": {"moe_k": 6},
    "exaone_moe": {"rope_theta": 1e4},
    "falcon_h1": {f"{name}_multiplier": 1.0 for name in _FALCON_SCALED}
    | {"mlp_multipliers": (1.0,) * 2, "ssm_multipliers": (1.0,) * 5, "mamba_norm_before_gate": True, "rope_theta": 1e4},
    "gemma2": {"sliding_window": 4096, "query_pre_attn_scalar": 256},
    "gemma3": {"sliding_window": 4096},
    "glm": {"partial_rotary_factor": 0.5},
    "glm4_moe_lite": {"rope_theta": 1e4},
    "kimi_linear": {"routed_scaling_factor": 2.446},
    "minicpm3": {"rope_theta": 1e4},
    "mistral": {"sliding_window": 4096},
    "nemotron_h": {"norm_topk_prob": True},
    "phi": {"partial_rotary_factor": 0.5},
    "phimoe": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen2": _QWEN_WINDOW | {"rope_theta": 1e4},
    "qwen2_5_vl": _QWEN_VL_WINDOW,
    "qwen2_moe": _QWEN_WINDOW | {"rope_theta": 1e4},
    "qwen2_vl": _QWEN_VL_WINDOW,
    "qwen3": _QWEN_WINDOW,
    "qwen3_moe": _QWEN_WINDOW,
    "qwen3_next": {"norm_topk_prob": True},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "smollm3": {"use_sliding_window": False, "rope_theta": 2e6},
    "starcoder2": {"rope_theta": 1e4},
}
