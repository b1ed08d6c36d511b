"""Translates what a GGUF file states of an embedder or a reranker into its configuration."""

import math

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.gguf import metadata
from warmlm.models.checkpoint.gguf.metadata import Source

DENSE_PREFIX = "dense_"  # of the layers that follow pooling: dense_2 and dense_3

_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by `pooling_type`, under sentence-transformers' names
_NO_POOLING = 0
_RANK_POOLING = 4
_CLASSIFIER = "cls.output.weight"


def job_config(source: Source) -> JsonObject:
    """Return the keys that make a model of any architecture an embedder or a reranker."""
    pooling = source.keys.get("pooling_type", _NO_POOLING)
    is_causal = source.keys.get("attention.causal", True)
    config: JsonObject = {} if is_causal else {"is_causal": False}
    if pooling == _RANK_POOLING or _CLASSIFIER in source.tensors:
        labels = _rows(source, _CLASSIFIER)
        answers_yes_or_no = labels == 2 and source.keys.get("classifier.output_labels") == ["yes", "no"]
        return config | {
            "architectures": ["ModelForSequenceClassification"],
            "num_labels": 1 if answers_yes_or_no else labels,
            "rerank_prompt": source.metadata.get("tokenizer.chat_template.rerank"),
        }
    if pooling == _NO_POOLING:  # a model that is not causal can't chat, and gets sentence-transformers' default
        return config if is_causal else config | {"pooling_mode": "mean"}
    if pooling not in _POOLING_MODES:
        raise ValueError(f"its pooling type is {pooling!r:.20}, which warmlm does not know")
    return config | {"pooling_mode": _POOLING_MODES[pooling]}


def bert(source: Source, config: JsonObject) -> None:
    """RoBERTa and XLM-RoBERTa have this architecture too. The converter drops the positions that they never use."""
    has_head = _CLASSIFIER in source.tensors and _rows(source, _CLASSIFIER) == 1
    if has_head and "cls.weight" not in source.tensors:
        raise ValueError(
            "it is a reranker whose pooler was left out when it was converted, so its scores would be wrong; "
            "serve the original model's folder"
        )
    _common(source, config)
    config |= {
        "model_type": "bert" if source.metadata.get("tokenizer.ggml.model") == "bert" else "roberta",
        "max_position_embeddings": _rows(source, "position_embd.weight"),
        "first_position": 0,
    }


def nomic_bert(source: Source, config: JsonObject) -> None:
    _common(source, config)
    config |= {
        "rope_theta": source.keys.get("rope.freq_base", 1000.0),
        "hidden_act": "silu" if source.has("ffn_gate.weight") else "gelu",
        "qkv_proj_bias": source.has("attn_output.bias"),
        "mlp_fc1_bias": source.has("ffn_up.bias"),
        "mlp_fc2_bias": source.has("ffn_down.bias"),
        "moe_every_n_layers": source.keys.get("moe_every_n_layers", 0),
        "moe_bias": False,  # the converter leaves it out
    }


def embedding_gemma(source: Source, config: JsonObject) -> None:
    metadata.gemma3(source, config)
    config["use_bidirectional_attention"] = True


def _common(source: Source, config: JsonObject) -> None:
    has_segments = "token_types.weight" in source.tensors
    config["type_vocab_size"] = _rows(source, "token_types.weight") if has_segments else 0
    config["layer_norm_eps"] = source.keys.get("attention.layer_norm_epsilon", 1e-12)


def _rows(source: Source, name: str) -> int:
    """A matrix of one row may be stored as a vector."""
    return math.prod(source.tensors[name].shape[:-1])
