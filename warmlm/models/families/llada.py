"""LLaDA: Llama's layers with no causal mask, under the names that its checkpoints use."""

import mlx.core as mx
from mlx import nn
from mlx_lm.models import activations

from warmlm.models.families.layers import Attend, Config, Ints, join_heads, split_heads
from warmlm.models.families.layouts import Tensors, renamed

_OFF = ("alibi", "attention_layer_norm", "bias_for_layer_norm", "include_bias", "input_emb_norm", "scale_logits")


class LLaDA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require(block_type=("llama",), layer_norm_type=("rms",), activation_type=("silu",), rope=(True,))
        config.require(clip_qkv=(None,), **dict.fromkeys(_OFF, (False,)))
        self.size = config["d_model"]
        self.inner_size = config.get("mlp_hidden_size") or config["mlp_ratio"] * self.size
        width = config.get("embedding_size") or config["vocab_size"]
        self.wte = nn.Embedding(width, self.size)
        self.ln_f = _norm(config)
        self.layers = [_Block(config, self.inner_size) for _ in range(config["n_layers"])]
        if not config.get("weight_tying", True):
            self.ff_out = nn.Linear(self.size, width, bias=False)

    def __call__(self, tokens: Ints, positions: Ints, attend: Attend) -> mx.array:
        """Return the hidden states of one input, whose positions are consecutive."""
        x: mx.array = self.wte(mx.array(tokens))
        for index, block in enumerate(self.layers):
            x = block(x, int(positions[0]), index, attend)
        return x

    def logits(self, hidden: mx.array) -> mx.array:
        output_layer = self.get("ff_out", self.wte.as_linear)
        logits: mx.array = output_layer(self.ln_f(hidden))
        return logits

    def sanitize(self, weights: Tensors) -> Tensors:
        return renamed(weights, {r"^model\.transformer\.": "", r"blocks\.": "layers."})


class _Block(nn.Module):
    def __init__(self, config: Config, inner: int) -> None:
        super().__init__()
        size = config["d_model"]
        self._heads = config["n_heads"]
        self._kv_heads = config.get("n_kv_heads") or (1 if config.get("multi_query_attention") else self._heads)
        head_size = size // self._heads
        bias = bool(config.get("include_qkv_bias"))
        self.q_proj = nn.Linear(size, size, bias=bias)
        self.attn_out = nn.Linear(size, size, bias=False)
        self.k_proj = nn.Linear(size, self._kv_heads * head_size, bias=bias)
        self.v_proj = nn.Linear(size, self._kv_heads * head_size, bias=bias)
        self.ff_proj = nn.Linear(size, inner, bias=False)
        self.up_proj = nn.Linear(size, inner, bias=False)
        self.ff_out = nn.Linear(inner, size, bias=False)
        self.attn_norm = _norm(config)
        self.ff_norm = _norm(config)
        self.rope = nn.RoPE(head_size, base=config.get("rope_theta", 10000.0))

    def __call__(self, x: mx.array, start: int, index: int, attend: Attend) -> mx.array:
        normed = self.attn_norm(x)
        queries = self.rope(split_heads(self.q_proj(normed), self._heads), offset=start)
        keys = self.rope(split_heads(self.k_proj(normed), self._kv_heads), offset=start)
        values = split_heads(self.v_proj(normed), self._kv_heads)
        x = x + self.attn_out(join_heads(attend(index, queries, keys, values)))
        normed = self.ff_norm(x)
        update: mx.array = self.ff_out(activations.swiglu(self.ff_proj(normed), self.up_proj(normed)))
        return x + update


def _norm(config: Config) -> nn.Module:
    return nn.RMSNorm(config["d_model"], config.get("rms_norm_eps", 1e-5))
