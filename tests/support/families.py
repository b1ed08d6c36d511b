"""Tiny random models of any of mlx-lm's families. Run this file to see which of the families get a plan."""

import importlib
import pkgutil
import sys
from unittest import mock

import mlx.core as mx
import mlx_lm.models
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import GraphRunner
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels import hooks
from warmlm.kernels.backend import choose_backend
from warmlm.kernels.plan.nodes import PlanRefused

VOCAB = 96
WINDOW = 5

# Each value, and the names that families have for it. A family reads only the names that it knows.
_NAMES = [
    (VOCAB, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size n_embd d_model model_dim block_dim hidden_dim"),
    (2, "num_hidden_layers n_layer n_layers num_layers num_transformer_layers"),
    (64, "intermediate_size n_inner block_ff_dim block_multiple_of intermediate_size_mlp mlp_hidden_size"),
    (4, "num_attention_heads n_head n_heads num_heads mamba_n_heads mamba_num_heads linear_num_value_heads"),
    (2, "num_key_value_heads n_kv_heads num_kv_heads linear_num_key_heads mamba_n_groups n_groups"),
    (16, "head_dim query_pre_attn_scalar qk_nope_head_dim v_head_dim hidden_size_per_layer_input kv_channels"),
    (32, "global_head_dim kv_lora_rank q_lora_rank linear_key_head_dim mamba_d_head mamba_head_dim"),
    (80, "linear_value_head_dim"),
    (8, "qk_rope_head_dim mamba_d_state ssm_state_size state_size time_step_rank mamba_dt_rank rotary_dim"),
    (4, "linear_conv_kernel_dim mamba_d_conv conv_kernel"),
    (3, "conv_L_cache"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok top_k_experts moe_topk moe_k n_group mamba_expand"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size"),
    (1, "n_shared_experts num_shared_experts topk_group first_k_dense_replace decoder_sparse_step num_dense_layers"),
    (2, "full_attention_interval sliding_window_pattern"),
    (WINDOW, "sliding_window"),
    (512, "max_position_embeddings n_positions n_ctx"),
    (1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps"),
    (10000.0, "rope_theta rotary_emb_base"),
    (0.5, "partial_rotary_factor rotary_pct attention_multiplier residual_multiplier"),
    (1.5, "logits_scaling embedding_multiplier routed_scaling_factor scale_emb scale_depth"),
    (1.0, "block_ffn_dim_multiplier"),
    (True, "norm_topk_prob use_conv_bias mamba_conv_bias conv_bias use_qkv_bias use_qk_norm use_expert_bias"),
    (False, "tie_word_embeddings attention_bias mlp_bias use_bias mamba_proj_bias block_auto_adjust_ff_dim"),
    ([], "mlp_only_layers"),
    (None, "rope_scaling"),
    (["sliding_attention", "full_attention"], "layer_types"),
    (64, "dim_model_base ffn_hidden_size expert_ffn_hidden_size ff_intermediate_size model_max_length block_size"),
    (2, "layer_group_size group_norm_size conv_window cla_share_factor num_attention_groups zero_expert_num"),
    (8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    (True, "qk_norm use_mixed_mlp_moe use_cla mla_scale_q_lora mla_scale_kv_lora linear_allow_neg_eigval"),
]
_COMMON = {name: value for value, names in _NAMES for name in names.split()}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
_YARN = {"rope_type": "yarn", "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_SCALED_QUERIES = {"rope_parameters": {**_YARN, "rope_theta": 10000.0, "llama_4_scaling_beta": 0.1}}
_SHARED_KV = {"layer_types": _COMMON["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_SOFT_CAP = {"final_logit_softcapping": 2.0}
_LONGCAT = {"attention_method": "MLA", "zero_expert_type": "identity"}
_PARTICULAR = {
    "afm7": {"num_kv_reuse_layers": 1},
    "apertus": {"post_norm": False},
    "baichuan_m1": {"sliding_window_layers": [0]},
    "dbrx": {
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
    },
    "deepseek_v2": {"rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gemma3n": {
        **_SHARED_KV,
        **_SOFT_CAP,
        "rope_local_base_freq": 1000.0,
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        "altup_num_inputs": 3,
        "altup_coef_clip": 1.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 8,
    },
    "gemma4": {**_SHARED_KV, **_SOFT_CAP},
    "gemma4_text": {**_SHARED_KV, **_SOFT_CAP, "enable_moe_block": True},
    "gpt_oss": {"rope_scaling": _YARN},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hunyuan": {"num_shared_expert": 1, "rope_scaling": {"alpha": 10.0, "factor": 1.0, "type": "dynamic"}},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2, "expert_layer_offset": 1, "expert_layer_period": 2},
    "kimi_linear": {"linear_attn_config": {"num_heads": 2, "head_dim": 32, "kda_layers": [1]}},
    "lfm2": _CONVOLUTIONS,
    "lfm2-vl": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "llama4": {
        "num_hidden_layers": 4,
        "attention_chunk_size": 4,
        "interleave_moe_layer_step": 1,
        "num_experts_per_tok": 1,
    },
    "llama4_text": {"no_rope_layers": [0, 1]},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT,
    "mamba2": {"time_step_limit": (0.01, 10.0)},
    "minicpm3": {"rope_scaling": {"long_factor": 2.0, "original_max_position_embeddings": 8}},
    "ministral3": _SCALED_QUERIES,
    "mistral3": {**_SCALED_QUERIES, "model_type": "ministral3"},
    "mistral4": _SCALED_QUERIES,
    "nemotron": {"hidden_act": "relu2"},
    "nemotron_h": {"hybrid_override_pattern": ["M", "*", "E", "-"], "num_hidden_layers": 4, "layer_types": None},
    "olmo_hybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "openelm": {"ffn_dim_divisor": 8, "num_query_heads": [4, 4], "num_kv_heads": [2, 2], "ffn_multipliers": [1, 2]},
    "phi": {"hidden_size": 96},  # its heads have 24 numbers
    "plamo": {"n_shared_head": 2},
    "recurrent_gemma": {
        "conv1d_width": 4,
        "logits_soft_cap": 2.0,
        "attention_window_size": WINDOW,
        "block_types": ["recurrent", "attention"],
    },
}


def build_family(name, **more):
    """Return a model in which every parameter is random, including those that start as ones or zeros."""
    module = importlib.import_module(f"mlx_lm.models.{name}")
    config = {**_COMMON, "model_type": name, **_PARTICULAR.get(name, {}), **more}
    config["text_config"] = dict(config)  # a family that reads images keeps its language model's here
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    model.eval()
    generator = np.random.default_rng(0)

    def randomised(parameter):
        if not mx.issubdtype(parameter.dtype, mx.floating):
            return parameter
        noise = mx.array(generator.normal(size=parameter.shape).astype(np.float32))
        return parameter + noise / 4 if parameter.ndim < 2 else noise / parameter.shape[-1] ** 0.5

    model.update(tree_map(randomised, model.parameters()))
    return model


def reference_logits(model, tokens):
    """Return what mlx-lm computes for a prefill of all but the last two tokens, and two decode steps."""
    cache = make_prompt_cache(model)
    with hooks.uncompiled(), _halved(KVCache), _halved(RotatingKVCache):
        parts = [model(mx.array([part]), cache=cache)[0] for part in (tokens[:-2], tokens[-2:-1], tokens[-1:])]
    return np.array(mx.concatenate(parts))


def _halved(kind):
    """Make a class of cache round its keys and values to f16, as a plan's does."""
    update = kind.update_and_fetch

    def rounding(cache, *parts):
        return update(cache, *(part.astype(mx.float16).astype(mx.float32) for part in parts))

    return mock.patch.object(kind, "update_and_fetch", rounding)


def plan_logits(runner, tokens):
    return runner.run([Span(runner.new_state(), tokens, len(tokens))])[0]


def relative_error(ours, theirs):
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def _survey(name):
    tokens = list(range(3, 15))
    try:
        model = build_family(name)
        expected = reference_logits(model, tokens)
    except Exception as error:  # mlx-lm's own, before any code of ours has run
        return f"not tried, since it needs Metal or a config of its own ({error!r:.300})"
    try:
        runner = PlanRunner(GraphRunner(model, choose_backend("cpu")))
    except PlanRefused as refusal:
        return f"no plan, because {refusal}"
    return f"plan, with logits off by {relative_error(plan_logits(runner, tokens), expected):.1e}"


def _every_family():
    names = [module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)]
    names.remove("olmo")  # it exits the process unless another package is installed
    return [name for name in names if hasattr(importlib.import_module(f"mlx_lm.models.{name}"), "Model")]


if __name__ == "__main__":
    for family in sys.argv[1:] or _every_family():
        print(f"{family}: {_survey(family)}", flush=True)
