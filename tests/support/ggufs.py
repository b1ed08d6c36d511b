"""Writes GGUF files as llama.cpp's converter lays them out, with the `gguf` package's own names and writer."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from support.seeded import references, seeded_weights
from support.tiny import CHATML

_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
# The keys that some of the reference checkpoints need beside those.
SSM = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.time_step_rank": 4, "ssm.inner_size": 128}
SLIDING = {"rope.freq_base_swa": 50.0, "attention.sliding_window_pattern": 2}
GEMMA_4 = {
    "rope.freq_base_swa": 50.0,
    "attention.sliding_window_pattern": [True, False, True, False],
    "feed_forward_length": [64, 64, 128, 128],
    "attention.key_length": 32,
    "attention.key_length_swa": 16,
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 32,
}
LATENT = {
    "leading_dense_block_count": 1,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length_mla": 24,
    "attention.value_length_mla": 16,
    "rope.dimension_count": 8,
    "expert_shared_count": 1,
    "expert_weights_scale": 1.8,
    "expert_weights_norm": True,
}
# Where each type's block has its float16 scales.
_SCALE_OFFSETS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
_SCALE_OFFSETS |= {"Q6_K": (208,), "MXFP4": ()}


def write_gguf(path, architecture, keys, tensors, metadata=None, **options):
    """`keys` are the architecture's own. A tensor is an array, or a type's name and its blocks."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in ({f"{architecture}.{key}": value for key, value in keys.items()} | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=Type[tensor[0]])
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(type_name, shape, seed=0):
    """Any codes, under scales that keep the values near 0.1."""
    values, size = gguf.GGML_QUANT_SIZES[Type[type_name]]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (int(np.prod(shape)) // values, size), np.uint8)
    for offset in _SCALE_OFFSETS.get(type_name, (0,)):
        scale = (2e-4 if values == 256 else 2e-3) * random.uniform(0.5, 1, (len(blocks), 1))
        blocks[:, offset : offset + 2] = scale.astype(np.float16).view(np.uint8)
    if type_name == "MXFP4":
        blocks[:, 0] = random.integers(119, 123, len(blocks))
    return blocks.reshape(*shape[:-1], -1)


def byte_tokenizer(folder):
    """The metadata for the tokenizer of a tiny model."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    plain = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    control = [token["content"] for token in saved["added_tokens"]]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": plain + control, "eos_token_id": len(plain) + 1}
    keys |= {
        "token_type": [1] * len(plain) + [3] * len(control),
        "merges": list(map(" ".join, saved["model"]["merges"])),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": CHATML}


def converted(name, architecture):
    """Return the keys and tensors of one of the reference checkpoints."""
    config = references()[name]["config"]
    config = config | config.get("text_config", {})
    keys = {theirs: config[ours] for ours, theirs in _KEYS.items() if config.get(ours) is not None}
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    keys["rope.freq_base"] = rope["rope_theta"]
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings", 0)
    tensors = _stacked_experts(seeded_weights(references()[name]["shapes"]))
    (arch,) = [each for each, text in gguf.MODEL_ARCH_NAMES.items() if text == architecture]
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    result = {}
    for stored, tensor in tensors.items():
        if re.search("vis(ual|ion)|multi_modal", stored):
            continue
        own = stored.replace("model.language_model.", "model.")
        for part, values in _parts(own, _changed(own, tensor, architecture, config), config).items():
            result[part if part.startswith("blk.") else names.get_name(part, (".weight", ".bias"))] = values
    return keys, result


def _stacked_experts(tensors):
    stacked = {}
    for name, tensor in tensors.items():
        if ".experts.0." in name:
            each = [tensors[name.replace(".experts.0.", f".experts.{index}.")] for index in range(4)]
            name = name.replace(".experts.0.", ".experts.")
            stacked[re.sub(r"model\.(.+)\.block_sparse_moe", r"\1.feed_forward", name)] = np.stack(each)
        elif not re.search(r"\.experts\.\d", name):
            stacked[name] = tensor
    return stacked


def _changed(name, tensor, architecture, config):
    if architecture in ("llama", "mistral3", "granitehybrid") and name.endswith(("q_proj.weight", "k_proj.weight")):
        return tensor.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(tensor.shape)
    if name.endswith("A_log"):
        tensor = -np.exp(tensor)
    if ".conv" in name and tensor.ndim == 3:
        tensor = tensor[:, 0]
    if architecture in ("gemma3", "qwen35moe") and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if "linear_attn" in name and "norm" not in name:
        size = 32 if re.search("qkv|_z|conv|out", name) else 1
        tiled = np.arange(4 * size).reshape(2, 2, size).swapaxes(0, 1).ravel()
        if "out_proj" in name:
            return tensor[:, tiled]
        return np.concatenate([tensor[: -4 * size], tensor[-4 * size :][tiled]])
    return tensor


def _parts(name, tensor, config):
    """The tensors that the converter splits, or names by hand."""
    block = "blk." + "".join(re.findall(r"layers\.(\d+)", name))
    if name.endswith("shared_mlp.input_linear.weight"):
        return dict(zip((f"{block}.ffn_gate.weight", f"{block}.ffn_up.weight"), np.split(tensor, 2), strict=True))
    if name.endswith("kv_b_proj.weight"):
        keys, values = np.split(tensor.reshape(4, 32, -1), 2, axis=1)
        return {f"{block}.attn_k_b.weight": keys.swapaxes(1, 2), f"{block}.attn_v_b.weight": values}
    if "experts.gate_up_proj" in name:
        suffix = "bias" if name.endswith("bias") else "weight"
        rows = tensor if suffix == "bias" else tensor.swapaxes(1, 2)
        return {f"{block}.ffn_gate_exps.{suffix}": rows[:, ::2], f"{block}.ffn_up_exps.{suffix}": rows[:, 1::2]}
    if name.endswith("experts.down_proj"):
        return {f"{block}.ffn_down_exps.weight": tensor.swapaxes(1, 2)}
    by_hand = {
        "shared_mlp.output_linear.weight": "ffn_down.weight",
        "dt_bias": "ssm_dt.bias",
        "e_score_correction_bias": "exp_probs_b.bias",
        "sinks": "attn_sinks.weight",
        "down_proj_bias": "ffn_down_exps.bias",
        "layer_scalar": "layer_output_scale.weight",
        "expert_bias": "exp_probs_b.bias",
    }
    return {next((f"{block}.{own}" for end, own in by_hand.items() if name.endswith(end)), name): tensor}
