"""Writes families.jsonl: for each family, the config and tensor shapes that transformers saves, and its logits.

It needs torch, which the tests do not. From tests/: `python -m models.data.make_families [NAME ...]`.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.numpy import load_file, save_file
from support.seeded import TOKENS, seeded_weights

FILE = Path(__file__).with_name("families.jsonl")
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEAD = {"head_dim": 16}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
WINDOW = {"sliding_window": 8}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
PHI_EXPERTS = HEAD | {"num_local_experts": 4, "attention_bias": True, "lm_head_bias": True}
SHARED_EXPERT = {"num_experts": 4, "shared_expert_intermediate_size": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
DELTA = HEAD | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
DELTA_EXPERTS = DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
GRANITE = {"embedding_multiplier": 2.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
GEMMA_3 = HEAD | SLIDING | {"query_pre_attn_scalar": 16}
GEMMA_4 = HEAD | {
    "num_hidden_layers": 4,
    "sliding_window": 8,
    "layer_types": SLIDING["layer_types"] * 2,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 96,
    "final_logit_softcapping": 30.0,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, **more}}


def rope_by_layer(**full):
    sliding = {"rope_type": "default", "rope_theta": 50.0}
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": rope(**full)["rope_parameters"]}}


def multimodal(text, vision, **more):
    return {"text_config": SIZES | text, "vision_config": vision, **more}


LLAMA_3 = rope(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
LONG_FACTORS = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
LONG_ROPE = rope(**LONG_FACTORS)
PHI_MOE_SCALES = {"short_mscale": 1.1, "long_mscale": 1.4, "original_max_position_embeddings": 64}
MROPE = {"mrope_section": [2, 3, 3]}

# By name: the model type, and what differs from SIZES and from transformers' defaults.
FAMILIES = {
    "llama": ("llama", rope()),
    "llama-3": ("llama", LLAMA_3),
    "llama-linear": ("llama", rope(rope_type="linear", factor=2.0)),
    "llama-yarn": ("llama", rope(**YARN, attention_factor=1.3)),
    "mistral": ("mistral", rope() | {"sliding_window": 8}),
    "ministral3": ("ministral3", HEAD | rope(**YARN, llama_4_scaling_beta=0.1, mscale=1.0, mscale_all_dim=1.0)),
    "mixtral": ("mixtral", rope() | {"num_local_experts": 4}),
    "qwen2": ("qwen2", rope()),
    "qwen2_moe": ("qwen2_moe", rope() | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}),
    "qwen3": ("qwen3", HEAD | rope()),
    "qwen3-yarn": ("qwen3", HEAD | rope(**YARN)),
    "qwen3_moe": ("qwen3_moe", HEAD | rope() | EXPERTS | {"num_experts": 4, "norm_topk_prob": True}),
    "qwen3_moe-yarn": ("qwen3_moe", HEAD | rope(**YARN) | EXPERTS | {"num_experts": 4}),
    "qwen3_next": ("qwen3_next", DELTA_EXPERTS | rope(partial_rotary_factor=0.5)),
    "qwen3_5_text": ("qwen3_5_text", DELTA | rope(partial_rotary_factor=0.5)),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", DELTA_EXPERTS | rope(partial_rotary_factor=0.5)),
    "gemma": ("gemma", HEAD | rope()),
    "gemma2": ("gemma2", HEAD | rope() | {"query_pre_attn_scalar": 16, "sliding_window": 64}),
    "gemma3_text": ("gemma3_text", GEMMA_3 | rope_by_layer(rope_type="linear", factor=8.0)),
    "gemma4_text": ("gemma4_text", GEMMA_4 | rope_by_layer(rope_type="proportional", partial_rotary_factor=0.25)),
    "phi": ("phi", rope(partial_rotary_factor=0.5)),
    "phi3": ("phi3", rope(partial_rotary_factor=0.75)),
    "phi3-longrope": ("phi3", LONG_ROPE | {"original_max_position_embeddings": 32}),
    "gpt_oss": ("gpt_oss", HEAD | SLIDING | rope(**YARN, truncate=False) | EXPERTS | {"num_local_experts": 4}),
    "smollm3": ("smollm3", rope() | {"no_rope_layer_interval": 2}),
    "olmo2": ("olmo2", rope()),
    "olmo3": ("olmo3", SLIDING),
    "olmoe": ("olmoe", rope() | {"num_experts": 4, "num_experts_per_tok": 2}),
    "granite": ("granite", rope() | GRANITE),
    "granitemoe": ("granitemoe", rope() | GRANITE | {"num_local_experts": 4}),
    "granitemoehybrid": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"mamba_n_heads": 4, "mamba_d_state": 32, "shared_intermediate_size": 64, "position_embedding_type": "nope"},
    ),
    "lfm2": ("lfm2", rope() | {"full_attn_idxs": [1], "intermediate_size": 96, "block_multiple_of": 32}),
    "lfm2_moe": (
        "lfm2_moe",
        rope() | EXPERTS | {"layer_types": ["conv", "full_attention"], "num_experts": 4, "num_dense_layers": 1},
    ),
    "glm4": ("glm4", HEAD | rope(partial_rotary_factor=0.5)),
    "glm4_moe": ("glm4_moe", HEAD | rope(partial_rotary_factor=0.5) | EXPERTS | {"n_routed_experts": 4}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | rope()),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | rope(**YARN, mscale=1.0, mscale_all_dim=1.0) | {"first_k_dense_replace": 1},
    ),
    "cohere": ("cohere", rope()),
    "cohere2": ("cohere2", rope() | SLIDING),
    "starcoder2": ("starcoder2", rope()),
    "gemma3": ("gemma3", multimodal(GEMMA_3 | rope_by_layer(), TOWER | {"image_size": 32}, mm_tokens_per_image=4)),
    "mistral3": ("mistral3", multimodal(HEAD | rope() | {"model_type": "mistral", "sliding_window": None}, TOWER)),
    "qwen2_5_vl": ("qwen2_5_vl", multimodal(rope(**MROPE), QWEN_TOWER)),
    "qwen3_vl": ("qwen3_vl", multimodal(HEAD | rope(**MROPE), QWEN_TOWER | {"deepstack_visual_indexes": []})),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        multimodal(
            HEAD | EXPERTS | rope(**MROPE) | {"num_experts": 4, "moe_intermediate_size": 48},
            QWEN_TOWER | {"deepstack_visual_indexes": []},
        ),
    ),
    "qwen3_5_moe": ("qwen3_5_moe", multimodal(DELTA_EXPERTS | rope(partial_rotary_factor=0.5), QWEN_TOWER)),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA_4
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "qwen3_5": ("qwen3_5", multimodal(DELTA | rope(partial_rotary_factor=0.5), QWEN_TOWER)),
    "gemma4": ("gemma4", multimodal(GEMMA_4, None, audio_config=None)),
    # The reference has 40 tokens, so it is well past these windows.
    "gemma2-window": ("gemma2", HEAD | rope() | WINDOW | {"query_pre_attn_scalar": 16, "num_hidden_layers": 3}),
    "starcoder2-window": ("starcoder2", rope() | WINDOW),
    "phi3-window": ("phi3", rope() | WINDOW),
    "phimoe-window": ("phimoe", rope() | WINDOW | PHI_EXPERTS),
    "mixtral-window": ("mixtral", rope() | WINDOW | {"num_local_experts": 4}),
    "ministral3-window": ("ministral3", HEAD | WINDOW | rope(**YARN, llama_4_scaling_beta=0.1)),
    "mistral3-window": ("mistral3", multimodal(HEAD | rope() | WINDOW | {"model_type": "mistral"}, TOWER)),
    "qwen2-window": ("qwen2", rope() | QWEN_WINDOW),
    "qwen2_moe-window": ("qwen2_moe", rope() | QWEN_WINDOW | EXPERTS | SHARED_EXPERT),
    "qwen3-window": ("qwen3", HEAD | rope() | QWEN_WINDOW),
    "qwen3_moe-window": ("qwen3_moe", HEAD | rope() | QWEN_WINDOW | EXPERTS | {"num_experts": 4}),
    "qwen2_5_vl-window": ("qwen2_5_vl", multimodal(rope(**MROPE) | QWEN_WINDOW, QWEN_TOWER)),
    "smollm3-window": ("smollm3", rope() | WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2}),
    "exaone4": ("exaone4", HEAD | rope() | SLIDING),
    # The reference is within the trained length of these, so transformers takes the short factors.
    "phi3-shortrope": ("phi3", LONG_ROPE | {"original_max_position_embeddings": 64}),
    "phimoe-shortrope": ("phimoe", PHI_EXPERTS | rope(**LONG_FACTORS, **PHI_MOE_SCALES)),
    "llama-mscale": ("llama", rope(**YARN, mscale=0.7)),
    "deepseek_v3-halves": ("deepseek_v3", LATENT | rope() | {"first_k_dense_replace": 1, "rope_interleave": False}),
    "gemma3_text-softcap": ("gemma3_text", GEMMA_3 | rope_by_layer() | {"final_logit_softcapping": 2.0}),
    "glm": ("glm", HEAD | rope(partial_rotary_factor=0.5)),
    "ernie4_5_moe": (
        "ernie4_5_moe",
        rope() | {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 32, "moe_layer_start_index": 0},
    ),
    "falcon_h1": (
        "falcon_h1",
        HEAD
        | rope()
        | {"key_multiplier": 0.4, "mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2}
        | {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 32},
    ),
    "jamba": ("jamba", {"attn_layer_offset": 1, "attn_layer_period": 2, "num_experts": 4, "use_mamba_kernels": False}),
    "mamba2": ("mamba2", {"num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 32}),
    "minicpm3": (
        "minicpm3",
        LATENT | rope(**LONG_FACTORS, original_max_position_embeddings=256) | {"qk_rope_head_dim": 16},
    ),
}


def reference(name, folder):
    model_type, options = FAMILIES[name]
    nested = "text_config" in options
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(options if nested else SIZES | options))
    )
    auto = transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    shapes = {key: list(value.shape) for key, value in load_file(folder / "model.safetensors").items()}
    save_file(seeded_weights(shapes), folder / "model.safetensors", {"format": "pt"})
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([TOKENS])).logits[0, -1, :24]
    saved = json.loads((folder / "config.json").read_text())
    return {"name": name, "logits": [round(each, 4) for each in logits.tolist()], "config": saved, "shapes": shapes}


if __name__ == "__main__":
    known = {each["name"]: each for each in map(json.loads, FILE.read_text().splitlines())} if FILE.exists() else {}
    for name in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            known[name] = reference(name, Path(folder))
    FILE.write_text(
        "".join(json.dumps(known[name], separators=(",", ":")) + "\n" for name in FAMILIES if name in known)
    )
