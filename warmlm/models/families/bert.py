"""BERT and RoBERTa, from checkpoints in transformers' layout."""

import re
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from warmlm.models.config import BERT_TYPES, first_position
from warmlm.models.families.layers import Attend, Config, join_heads, split_heads

MODEL_TYPES = BERT_TYPES
_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
_UNUSED = re.compile(r"pooler\.|classifier\.|cls\.seq_relationship|position_ids|token_type_ids|head\.decoder")
# From the checkpoints' names to ours, in this order.
_RENAMES = {
    r"^(bert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^(cls\.predictions(\.transform)?|lm_head)\.": "head.",
    r"^head\.(LayerNorm|layer_norm)": "head.norm",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "layers.",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "attended",
    r"attention\.output\.LayerNorm": "attended_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"output\.LayerNorm": "norm",
}


def has_head(config: Mapping[str, Any]) -> bool:
    """Whether the checkpoint can fill masks."""
    return any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in config.get("architectures") or ())


class Bert(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require(position_embedding_type=("absolute",), hidden_act=tuple(_GELUS), is_decoder=(False,))
        self.size, self.inner_size = config["hidden_size"], config["intermediate_size"]
        self._first = first_position(config)
        self.word_embeddings = nn.Embedding(config["vocab_size"], self.size)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], self.size)
        self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), self.size)
        self.norm = _norm(config)
        self.layers = [_Layer(config) for _ in range(config["num_hidden_layers"])]

    def __call__(self, tokens: NDArray[np.int32], positions: NDArray[np.int32], attend: Attend) -> Any:
        x = self.word_embeddings(mx.array(tokens)) + self.token_type_embeddings(mx.array([0]))
        x = self.norm(x + self.position_embeddings(mx.array(positions + self._first)))
        for index, layer in enumerate(self.layers):
            x = layer(x, index, attend)
        return x

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        renamed = {}
        for name, weight in weights.items():
            for pattern, replacement in _RENAMES.items():
                name = re.sub(pattern, replacement, name)
            if not _UNUSED.match(name) and ("head" in self or not name.startswith("head.")):
                renamed[name] = weight
        return renamed


class MaskedBert(Bert):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require(tie_word_embeddings=(True,))
        self.head = _Head(config)

    def logits(self, hidden: mx.array) -> Any:
        head = self.head
        return self.word_embeddings.as_linear(head.norm(head.gelu(head.dense(hidden)))) + head.bias


class _Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        size, inner, self._heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        self.query, self.key, self.value, self.attended = (nn.Linear(size, size) for _ in range(4))
        self.up, self.gelu, self.down = nn.Linear(size, inner), _gelu(config), nn.Linear(inner, size)
        self.attended_norm, self.norm = _norm(config), _norm(config)

    def __call__(self, x: mx.array, index: int, attend: Attend) -> Any:
        queries, keys, values = (split_heads(part(x), self._heads) for part in (self.query, self.key, self.value))
        x = self.attended_norm(x + self.attended(join_heads(attend(index, queries, keys, values))))
        return self.norm(x + self.down(self.gelu(self.up(x))))


class _Head(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dense = nn.Linear(config["hidden_size"], config["hidden_size"])
        self.gelu, self.norm, self.bias = _gelu(config), _norm(config), mx.zeros(config["vocab_size"])


def _norm(config: Config) -> Any:
    return nn.LayerNorm(config["hidden_size"], config.get("layer_norm_eps", 1e-12))


def _gelu(config: Config) -> Any:
    return nn.GELU(_GELUS[config.get("hidden_act", "gelu")])
