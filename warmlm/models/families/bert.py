"""BERT and RoBERTa, as an encoder, a masked language model and a cross-encoder; and Nomic's and MPNet's encoders."""

import re
from itertools import pairwise

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models import activations

from warmlm.models.families.bert_types import PLAIN_BERT_TYPES, first_position, with_bert_keys
from warmlm.models.families.bert_variants import Mixture, RelativePositions, RotaryPositions, in_our_layout
from warmlm.models.families.inputs import within_inputs
from warmlm.models.families.layers import Attend, Config, Ints, attend_to_all, join_heads, split_heads
from warmlm.models.families.layouts import Tensors, renamed

_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}
_SWIGLUS = ("swiglu", "silu")  # in Nomic's model, either name means a gated layer
_UNUSED = re.compile(r"cls\.seq_relationship|position_ids|token_type_ids|head\.decoder|.+\.(inv_freq|norm_factor)")
_HEADS = ("head", "pooler", "classifier")  # dropped unless this kind of model has them
# From the checkpoints' names to ours, in this order.
_RENAMES = {
    r"^(bert|roberta|mpnet|nomic_bert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^(cls\.predictions(\.transform)?|lm_head)\.": "head.",
    r"^head\.(LayerNorm|layer_norm)": "head.norm",
    r"^(pooler|classifier)\.dense": "pooler",
    r"^classifier\.out_proj": "classifier",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "layers.",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "attended",
    r"attention\.output\.LayerNorm": "attended_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"output\.LayerNorm": "norm",
    # MPNet
    r"attention\.attn\.": "self_attn.",
    r"attention\.LayerNorm": "attended_norm",
    r"^encoder\.relative_attention_bias\.weight": "positions.bias",
    # Nomic's, as it is published and as transformers names it
    r"^emb_ln": "norm",
    r"^encoder\.layers\.": "layers.",
    r"\.self_attn\.q(_proj)?\.": ".query.",
    r"\.self_attn\.k(_proj)?\.": ".key.",
    r"\.self_attn\.v(_proj)?\.": ".value.",
    r"\.(self_attn\.o(_proj)?|attn\.out_proj)\.": ".attended.",
    r"\.attn\.": ".",
    r"mlp\.(fc1|fc11|up_proj)\.": "up.",
    r"mlp\.(fc12|gate_proj)\.": "gate.",
    r"mlp\.(fc2|down_proj)\.": "down.",
    r"mlp\.router\.layer": "mixture.router",
    r"mlp\.experts\.mlp": "mixture.experts",
    r"mlp\.experts\.bias": "mixture.bias",
    r"norm1|post_attention_layernorm": "attended_norm",
    r"norm2|post_mlp_layernorm": "norm",
}


class Bert(nn.Module):
    """The encoder. Several inputs share a pass, one after another and with no padding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config = Config(with_bert_keys(config))
        is_nomic = config["model_type"] == "nomic_bert"
        config.require(
            position_embedding_type=("absolute",),
            hidden_act=(*_GELUS, *_SWIGLUS * is_nomic),
            **dict.fromkeys(("is_decoder", "prenorm", "use_rms_norm", "parallel_block"), (False,)),
        )
        self.size = config["hidden_size"]
        self.inner_size = config["intermediate_size"]
        self._first_position = first_position(config)
        self.word_embeddings = nn.Embedding(config["vocab_size"], self.size)
        if is_nomic:
            self.positions = RotaryPositions(config)
        else:
            self.position_embeddings = nn.Embedding(config["max_position_embeddings"], self.size)
        if config["model_type"] == "mpnet":
            self.positions = RelativePositions(config)
        if config.get("type_vocab_size", 2):
            self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), self.size)
        self.norm = _norm(config)
        self.layers = [_Layer(config, index) for index in range(config["num_hidden_layers"])]

    def __call__(self, tokens: Ints, positions: Ints, attend: Attend, type_ids: Ints | None = None) -> mx.array:
        """Return the hidden states, as [token, size]. A model whose attention depends on positions uses its own."""
        if "positions" in self:
            attend = within_inputs(positions, self.positions.attention())
        return self.encode(self.embed(tokens, positions, type_ids), attend)

    def encode(self, x: mx.array, attend: Attend) -> mx.array:
        """Take embeddings through the layers."""
        for index, layer in enumerate(self.layers):
            x = layer(x, index, attend)
        return x

    def embed(self, tokens: Ints | mx.array, positions: Ints | mx.array, type_ids: Ints | mx.array | None) -> mx.array:
        x = self.word_embeddings(mx.array(tokens))
        if "token_type_embeddings" in self:
            x = x + self.token_type_embeddings(mx.array([0] if type_ids is None else type_ids))
        if "position_embeddings" in self:
            x = x + self.position_embeddings(mx.array(positions + self._first_position))
        normed: mx.array = self.norm(x)
        return normed

    def sanitize(self, weights: Tensors) -> Tensors:
        if "classifier.dense.weight" in weights:  # RoBERTa's head has its own first layer
            weights = {name: tensor for name, tensor in weights.items() if ".pooler." not in name}
        absent = tuple(f"{head}." for head in _HEADS if head not in self)
        ours = in_our_layout(renamed(weights, _RENAMES), self.inner_size)
        return {name: tensor for name, tensor in ours.items() if not (_UNUSED.match(name) or name.startswith(absent))}


class MaskedBert(Bert):
    """The encoder with the head that fills masks."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require(model_type=PLAIN_BERT_TYPES, tie_word_embeddings=(True,))
        self.head = _MaskedHead(config)

    def logits(self, hidden: mx.array) -> mx.array:
        transformed = self.head.norm(self.head.gelu(self.head.dense(hidden)))
        logits: mx.array = self.word_embeddings.as_linear(transformed) + self.head.bias
        return logits


class BertCrossEncoder(Bert):
    """The encoder with the head that scores a query and a document from their first token."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require(model_type=PLAIN_BERT_TYPES)
        self.pooler = nn.Linear(self.size, self.size)
        self.classifier = nn.Linear(self.size, 1)

    def score(self, tokens: Ints, positions: Ints, attend: Attend, type_ids: Ints) -> mx.array:
        """Return one row of logits for each input."""
        x = self.embed(tokens, positions, type_ids)
        *earlier, last = self.layers
        for index, layer in enumerate(earlier):
            x = layer(x, index, attend)
        return self.score_of(last.first_tokens(x, np.flatnonzero(positions == 0).tolist()))

    def score_of(self, firsts: mx.array) -> mx.array:
        """Return the logits for the hidden states of first tokens."""
        logits: mx.array = self.classifier(mx.tanh(self.pooler(firsts)))
        return logits


class _Layer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        size = config["hidden_size"]
        inner_size = config["intermediate_size"]
        self._heads = config["num_attention_heads"]
        has_bias = config.get("qkv_proj_bias", True)
        self.query = nn.Linear(size, size, has_bias)
        self.key = nn.Linear(size, size, has_bias)
        self.value = nn.Linear(size, size, has_bias)
        self.attended = nn.Linear(size, size, has_bias)
        period = config.get("moe_every_n_layers")
        if period and index % period == 1:
            self.mixture = Mixture(config)
        else:
            self.up = nn.Linear(size, inner_size, config.get("mlp_fc1_bias", True))
            if config.get("hidden_act") in _SWIGLUS:
                self.gate = nn.Linear(size, inner_size, config["mlp_fc1_bias"])
            else:
                self.gelu = _gelu(config)
            self.down = nn.Linear(inner_size, size, config.get("mlp_fc2_bias", True))
        self.attended_norm = _norm(config)
        self.norm = _norm(config)

    def __call__(self, x: mx.array, index: int, attend: Attend) -> mx.array:
        queries = split_heads(self.query(x), self._heads)
        keys = split_heads(self.key(x), self._heads)
        values = split_heads(self.value(x), self._heads)
        return self._after_attention(x, attend(index, queries, keys, values))

    def first_tokens(self, x: mx.array, starts: list[int]) -> mx.array:
        """Return the output for only the first token of each input, which saves most of the layer's work."""
        firsts = x[mx.array(starts)]
        queries = split_heads(self.query(firsts), self._heads)
        keys = split_heads(self.key(x), self._heads)
        values = split_heads(self.value(x), self._heads)
        attended = [
            attend_to_all(0, queries[:, :, row : row + 1], keys[:, :, start:end], values[:, :, start:end])
            for row, (start, end) in enumerate(pairwise([*starts, len(x)]))
        ]
        return self._after_attention(firsts, mx.concatenate(attended, axis=2))

    def _after_attention(self, x: mx.array, attended: mx.array) -> mx.array:
        x = self.attended_norm(x + self.attended(join_heads(attended)))
        output: mx.array = self.norm(x + (self.mixture(x) if "mixture" in self else self._feed_forward(x)))
        return output

    def _feed_forward(self, x: mx.array) -> mx.array:
        inner = activations.swiglu(self.gate(x), self.up(x)) if "gate" in self else self.gelu(self.up(x))
        output: mx.array = self.down(inner)
        return output


class _MaskedHead(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.dense = nn.Linear(config["hidden_size"], config["hidden_size"])
        self.gelu = _gelu(config)
        self.norm = _norm(config)
        self.bias = mx.zeros(config["vocab_size"])


def _norm(config: Config) -> nn.Module:
    return nn.LayerNorm(config["hidden_size"], config.get("layer_norm_eps", 1e-12))


def _gelu(config: Config) -> nn.Module:
    return nn.GELU(_GELUS[config.get("hidden_act", "gelu")])
