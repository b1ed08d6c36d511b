"""Tiny checkpoints with a multi-token prediction head, under the names that the published ones use."""

import importlib
import json
import zlib

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from support.tiny import config_of, write_tokenizer

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
_GLM = {
    **config_of("llama"),
    **_EXPERTS,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "attention_bias": False,
    "rope_scaling": None,
    "num_nextn_predict_layers": 1,
}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
CONFIGS = {
    "qwen3_5": config_of("qwen3_5"),
    "qwen3_5_moe": config_of("qwen3_5", **_EXPERTS, num_experts=4, shared_expert_intermediate_size=64),
    "glm4_moe": {**_GLM, "use_qk_norm": True, "partial_rotary_factor": 0.5},
    "glm4_moe_lite": {**_GLM, **_LATENT, "num_key_value_heads": 4, "partial_rotary_factor": 1.0},
}


def _random(name, shape):
    """The same on any machine, and for any version of MLX."""
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.1, shape).astype(np.float32)
    return mx.array(values)


def _published(name, tensor, is_qwen):
    """Yield a parameter of mlx-lm's model as the tensors that transformers saves for it."""
    name = name.removeprefix("language_model.")
    if "switch_mlp" in name:
        for expert in range(len(tensor)):
            yield name.replace("switch_mlp", f"experts.{expert}"), tensor.shape[1:], 0
    elif "embed_q" in name:
        yield name.replace("embed_q", "kv_b_proj"), (4 * 32, 32), 0
    elif "conv1d" in name:
        yield name, (tensor.shape[0], 1, tensor.shape[1]), 0
    elif "unembed_out" not in name:
        is_centred_on_zero = is_qwen and "linear_attn" not in name
        yield name, tensor.shape, int(name.endswith("norm.weight") and not is_centred_on_zero)


def write_with_head(folder, kind):
    config = {**CONFIGS[kind], "model_type": kind}
    is_qwen = kind.startswith("qwen")
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    parameters = dict(tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters()))
    specs = [spec for name, tensor in parameters.items() for spec in _published(name, tensor, is_qwen)]
    head_layer = "mtp.layers.0." if is_qwen else "model.layers.2."
    specs += [(name.replace("model.layers.1.", head_layer), *rest) for name, *rest in specs if ".layers.1." in name]
    if is_qwen:
        specs += [(f"mtp.{name}.weight", (64,), 0) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
        specs += [("mtp.fc.weight", (64, 128), 0)]
    else:
        specs += [(f"{head_layer}{name}.weight", (64,), 1) for name in ("enorm", "hnorm", "shared_head.norm")]
        specs += [(f"{head_layer}eh_proj.weight", (64, 128), 0), (f"{head_layer}embed_tokens.weight", (320, 64), 0)]
    tensors = {name: _random(name, shape) + centre for name, shape, centre in specs}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder)
