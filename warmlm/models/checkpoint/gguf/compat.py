"""Rewrites the header of a file that Ollama's converter wrote into llama.cpp's conventions, which the rest reads.

Ollama lists the differences in its llama/compat/llama-ollama-compat.cpp. A file of llama.cpp's comes out unchanged.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import replace

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.gguf.header import TensorInfo
from warmlm.models.checkpoint.gguf.metadata import Source

# One file may also hold a vision encoder, an audio encoder and a draft head, with keys of their own.
_OTHER_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_OTHER_KEYS = re.compile(r"(vision|audio|mm)\..+|.+_token_(id|index)")
_KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_PRE = "tokenizer.ggml.pre"
# Ollama's converter writes "default" for a pre-tokenizer that it does not recognise. These families have only one.
_FAMILY_PRE = {
    "gpt-oss": "gpt-4o",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2",
    "mistral3": "tekken",
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
}
_SCALED_GEMMA_3_CONTEXT = 131072
# Ollama keeps Gemma 3's turns in a Go template beside the file. Gemma has no system role, so the user says that part.
_GEMMA_3_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for message in messages[messages[0].role == 'system':] %}"
    "<start_of_turn>{{ ('model' if message.role == 'assistant' else 'user') + '\\n' }}"
    "{{ system + '\\n\\n' if system and loop.first else '' }}{{ message.content | trim }}<end_of_turn>{{ '\\n' }}"
    "{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)
SPARE_TEMPLATE = "warmlm.spare_chat_template"  # the key of the template for a file that is used without its manifest


def standard_source(metadata: JsonObject, tensors: dict[str, TensorInfo]) -> Source:
    """Return the language model's part of a header, as llama.cpp's converter would have written it."""
    architecture = str(metadata.get("general.architecture"))
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    file = Source(architecture, keys, dict(metadata), tensors)
    if architecture in _RULES:
        _RULES[architecture](file)

    file.tensors = {name: info for name, info in file.tensors.items() if not name.startswith(_OTHER_TENSORS)}
    renamed = {ours: file.keys[theirs] for theirs, ours in _KEY_NAMES.items() if theirs in file.keys}
    file.keys = renamed | {key: value for key, value in file.keys.items() if not _OTHER_KEYS.fullmatch(key)}
    for name, info in file.tensors.items():
        if name.endswith("ffn_down_exps.weight"):
            file.keys.setdefault("expert_feed_forward_length", info.shape[-1])
    if _lacks_pre_tokenizer(file) and file.architecture in _FAMILY_PRE:
        file.metadata[_PRE] = _FAMILY_PRE[file.architecture]
    return file


def _rename(file: Source, old: str, new: str) -> None:
    """Replace a pattern in every tensor's name."""
    renamed = [replace(info, name=re.sub(old, new, name)) for name, info in file.tensors.items()]
    file.tensors = {info.name: info for info in renamed}


def _lacks_pre_tokenizer(file: Source) -> bool:
    return file.metadata.get(_PRE) in (None, "", "default")


def _bert(file: Source) -> None:
    """snowflake-arctic-embed2 has its tokenizer's character map in base64, one character to a string."""
    key = "tokenizer.ggml.precompiled_charsmap"
    if file.metadata.get(key) and isinstance(file.metadata[key][0], str):
        file.metadata[key] = base64.b64decode("".join(file.metadata[key]) + "==")


def _deepseek(file: Source) -> None:
    """Some files have latent attention's matrix both joined and split."""
    if any(name.endswith("attn_k_b.weight") for name in file.tensors):
        file.tensors = {name: info for name, info in file.tensors.items() if not name.endswith("attn_kv_b.weight")}


def _gemma_3(file: Source) -> None:
    # These tokens stand for images, and the embedding has no rows for them.
    rows = file.tensors["token_embd.weight"].shape[0]
    for key in file.metadata.keys() & {f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")}:
        file.metadata[key] = file.metadata[key][:rows]

    keys = file.keys
    is_ollamas = (
        "attention.layer_norm_rms_epsilon" not in keys
        or keys.keys() & {"mm.tokens_per_image", "vision.block_count", "rope.global.freq_base", "rope.local.freq_base"}
        or file.metadata.keys() & {"tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"}
        or any(name.startswith(_OTHER_TENSORS) for name in file.tensors)
    )
    keys.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    if "dense.0.weight" in file.tensors:
        _embedding_gemma(file)
    elif is_ollamas:
        file.metadata[SPARE_TEMPLATE] = _GEMMA_3_TEMPLATE
        context = keys.get("context_length", 0)
        # Every size but the smallest two reads images and has its RoPE scaled, which these files leave out.
        if context >= _SCALED_GEMMA_3_CONTEXT or "vision.block_count" in keys:
            keys.setdefault("rope.scaling.factor", 8.0)
        # The 1B file states Gemma 2's cap. The models of other makers that do have one have no sliding window.
        if 0 < keys.get("attention.sliding_window", 0) < context:
            keys.pop("final_logit_softcapping", None)


def _embedding_gemma(file: Source) -> None:
    file.architecture = "gemma-embedding"
    file.keys.pop("attention.sliding_window_pattern", None)
    _rename(file, r"^dense\.0\.", "dense_2.")
    _rename(file, r"^dense\.1\.", "dense_3.")
    _rename(file, r"^norm\.", "output_norm.")


def _gemma_4(file: Source) -> None:
    """The tokenizer is named as SentencePiece, but it is BPE with stated merges, and its scores mean nothing."""
    if file.metadata.get("tokenizer.ggml.model") == "llama" and file.metadata.get("tokenizer.ggml.merges"):
        file.metadata["tokenizer.ggml.model"] = "gemma4"
    _rename(file, r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


def _glm_4_moe_lite(file: Source) -> None:
    """The plain keys have the size of a head, and the `_mla` keys that of the latent vector. llama.cpp swaps them."""
    file.architecture = "deepseek2"
    file.keys["attention.key_length_mla"] = file.keys["attention.key_length"]
    file.keys["attention.value_length_mla"] = file.keys.get("attention.value_length", file.keys["attention.key_length"])
    file.metadata[_PRE] = "glm4"
    _deepseek(file)


def _gpt_oss(file: Source) -> None:
    file.architecture = "gpt-oss"
    file.keys.setdefault("rope.scaling.type", "yarn")
    file.metadata[_PRE] = "gpt-4o"
    _rename(file, r"\.attn_out\.", ".attn_output.")
    _rename(file, r"\.attn_sinks$", ".attn_sinks.weight")


def _lfm_2(file: Source) -> None:
    """The stated width of the feed-forward layers may be the one from before the model adjusts it."""
    if "output_norm.weight" in file.tensors and "token_embd_norm.weight" not in file.tensors:
        _rename(file, r"^output_norm\.", "token_embd_norm.")
        file.metadata[_PRE] = "lfm2"
    if "blk.0.ffn_gate.weight" in file.tensors:
        file.keys["feed_forward_length"] = file.tensors["blk.0.ffn_gate.weight"].shape[0]


def _llama(file: Source) -> None:
    """The first Llama 3 files name no pre-tokenizer."""
    if _lacks_pre_tokenizer(file) and "<|eot_id|>" in file.metadata.get("tokenizer.ggml.tokens", ()):
        file.metadata[_PRE] = "llama-bpe"


def _qwen_2_5_vl(file: Source) -> None:
    file.architecture = "qwen2vl"


# By the file's `general.architecture`. Mistral 3, Qwen3-VL and Qwen3.5 need only what every file gets.
_RULES: dict[str, Callable[[Source], None]] = {
    "bert": _bert,
    "deepseek2": _deepseek,
    "gemma3": _gemma_3,
    "gemma4": _gemma_4,
    "glm4moelite": _glm_4_moe_lite,
    "gptoss": _gpt_oss,
    "lfm2": _lfm_2,
    "lfm2moe": _lfm_2,
    "llama": _llama,
    "qwen25vl": _qwen_2_5_vl,
}
