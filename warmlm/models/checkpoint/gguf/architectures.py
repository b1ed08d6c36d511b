"""The table of GGUF architectures: for each, its mlx-lm family, its configuration and the names of its tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from warmlm.models.checkpoint.gguf import encoders, metadata

_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.(.+)")

# From GGUF's name to mlx-lm's. A key without ".weight" or ".bias" stands for both.
_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    rule: metadata.Rule | None = None
    layer_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from the usual ones
    outer_names: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    layers: str = "model.layers"
    interleaves_rope: bool = False  # whether the rows of Q and K were reordered, for RoPE over adjacent pairs

    @property
    def may_have_experts(self) -> bool:
        return "ffn_down_exps" in self.layer_names

    def mlx_name(self, name: str) -> str | None:
        """Return mlx-lm's name for a tensor, or None if the architecture has no such tensor."""
        match = _LAYER_TENSOR.fullmatch(name)
        names = {**_LAYER_NAMES, **self.layer_names} if match else {**_OUTER_NAMES, **self.outer_names}
        own = match[2] if match else name
        start = f"{self.prefix}{self.layers}.{match[1]}." if match else self.prefix
        if own in names:
            return start + names[own]
        stem, _, suffix = own.rpartition(".")
        return f"{start}{names[stem]}.{suffix}" if stem in names else None


def _projections(suffix: str, module: str) -> dict[str, str]:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def _experts(block: str, router: str = "gate", experts: str = "switch_mlp") -> dict[str, str]:
    return {"ffn_gate_inp": f"{block}.{router}", **_projections("_exps", f"{block}.{experts}")}


_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA_4 = {
    **_GEMMA,
    **_projections("_exps", "experts.switch_glu"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_GEMMA_4_OUTER = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_PHI_3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_QWEN_3_5 = {
    **_experts("mlp"),
    **_projections("_shexp", "mlp.shared_expert"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_GPT_OSS = {**_experts("mlp", "router", "experts"), "attn_sinks.weight": "self_attn.sinks"}
_GRANITE = _experts("block_sparse_moe", "router.layer")
_GRANITE_HYBRID = {
    **_GRANITE,
    "ffn_gate_up_shexp": "shared_mlp.input_linear",
    "ffn_down_shexp": "shared_mlp.output_linear",
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}
_LFM_2 = {
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
}
_LFM_2_MOE = {
    **_LFM_2,
    **_projections("", "feed_forward"),
    **_experts("feed_forward"),
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM_2_OUTER = {"token_embd_norm": "model.embedding_norm"}
_LATENT_ATTENTION = {
    **_experts("mlp"),
    **_projections("_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b": "self_attn.embed_q",
    "attn_v_b": "self_attn.unembed_out",
}
_CLASSIFIER = {"cls.output": "classifier"}
_BERT = {
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_output": "attended",
    "attn_output_norm": "attended_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
    "ffn_gate_inp": "mixture.router",
    "ffn_up_exps": "mixture.experts.fc1",
    "ffn_down_exps": "mixture.experts.fc2",
    "layer_output_norm": "norm",
}
_BERT_OUTER = {
    **_CLASSIFIER,
    "token_embd": "word_embeddings",
    "token_types": "token_type_embeddings",
    "position_embd": "position_embeddings",
    "token_embd_norm": "norm",
    "cls": "pooler",
}
_NOMIC_BERT = Architecture("nomic_bert", encoders.nomic_bert, _BERT, _BERT_OUTER, layers="layers")
_QWEN_3 = Architecture("qwen3", outer_names=_CLASSIFIER)
_QWEN_3_MOE = Architecture("qwen3_moe", metadata.qwen3_moe, _experts("mlp"))

# By the file's `general.architecture`. Mistral and Mixtral files say "llama".
# On text alone, a Qwen-VL model's three kinds of position are all the same, so it is the plain Qwen model.
ARCHITECTURES = {
    "bert": Architecture("bert", encoders.bert, _BERT, _BERT_OUTER, layers="layers"),
    "deepseek2": Architecture("glm4_moe_lite", metadata.deepseek, _LATENT_ATTENTION),
    "gemma-embedding": Architecture("gemma3_text", encoders.embedding_gemma, _GEMMA),
    "gemma2": Architecture("gemma2", metadata.gemma2, _GEMMA),
    "gemma3": Architecture("gemma3_text", metadata.gemma3, _GEMMA),
    "gemma4": Architecture("gemma4_text", metadata.gemma4, _GEMMA_4, _GEMMA_4_OUTER),
    "gpt-oss": Architecture("gpt_oss", metadata.gpt_oss, _GPT_OSS),
    "granite": Architecture("granite", metadata.granite, _GRANITE, interleaves_rope=True),
    "granitehybrid": Architecture("granitemoehybrid", metadata.granite_hybrid, _GRANITE_HYBRID, interleaves_rope=True),
    "granitemoe": Architecture("granitemoe", metadata.granite, _GRANITE, interleaves_rope=True),
    "lfm2": Architecture("lfm2", metadata.lfm2, _LFM_2, _LFM_2_OUTER),
    "lfm2moe": Architecture("lfm2_moe", metadata.lfm2, _LFM_2_MOE, _LFM_2_OUTER),
    "llama": Architecture("llama", metadata.llama, _experts("block_sparse_moe"), interleaves_rope=True),
    "mistral3": Architecture("ministral3", metadata.mistral3, interleaves_rope=True),
    "nomic-bert": _NOMIC_BERT,
    "nomic-bert-moe": _NOMIC_BERT,
    "phi3": Architecture("phi3", metadata.phi3, _PHI_3),
    "qwen2": Architecture("qwen2"),
    "qwen2vl": Architecture("qwen2"),
    "qwen3": _QWEN_3,
    "qwen35": Architecture("qwen3_5", metadata.qwen3_5, _QWEN_3_5, prefix="language_model."),
    "qwen35moe": Architecture("qwen3_5_moe", metadata.qwen3_5, _QWEN_3_5, prefix="language_model."),
    "qwen3moe": _QWEN_3_MOE,
    "qwen3vl": _QWEN_3,
    "qwen3vlmoe": _QWEN_3_MOE,
    "smollm3": Architecture("smollm3", metadata.smollm3, interleaves_rope=True),
}
