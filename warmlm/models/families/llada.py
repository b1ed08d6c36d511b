"""LLaDA: Llama's layers with no causal mask, under the names that its checkpoints use."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models import activations
from numpy.typing import NDArray

from warmlm.models.families.layers import Attend, Config, join_heads, split_heads

MODEL_TYPES = ("llada",)
_OFF = ("alibi", "attention_layer_norm", "bias_for_layer_norm", "include_bias", "input_emb_norm", "scale_logits")


class LLaDA(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require(block_type=("llama",), layer_norm_type=("rms",), activation_type=("silu",), rope=(True,))
        config.require(clip_qkv=(None,), **dict.fromkeys(_OFF, (False,)))
        self.size = config["d_model"]
        self.inner_size = config.get("mlp_hidden_size") or config["mlp_ratio"] * self.size
        width = config.get("embedding_size") or config["vocab_size"]
        self.wte, self.ln_f = nn.Embedding(width, self.size), _norm(config)
        self.layers = [_Block(config, self.inner_size) for _ in range(config["n_layers"])]
        if not config.get("weight_tying", True):
            self.ff_out = nn.Linear(self.size, width, bias=False)

    def __call__(self, tokens: NDArray[np.int32], positions: NDArray[np.int32], attend: Attend) -> Any:
        """The positions are consecutive."""
        x = self.wte(mx.array(tokens))
        for index, block in enumerate(self.layers):
            x = block(x, int(positions[0]), index, attend)
        return x

    def logits(self, hidden: mx.array) -> Any:
        return self.get("ff_out", self.wte.as_linear)(self.ln_f(hidden))

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return {
            name.removeprefix("model.transformer.").replace("blocks.", "layers."): weight
            for name, weight in weights.items()
        }


class _Block(nn.Module):
    def __init__(self, config: Config, inner: int) -> None:
        super().__init__()
        size, self._heads = config["d_model"], config["n_heads"]
        self._kv_heads = config.get("n_kv_heads") or (1 if config.get("multi_query_attention") else self._heads)
        head_size, bias = size // self._heads, bool(config.get("include_qkv_bias"))
        self.q_proj, self.attn_out = nn.Linear(size, size, bias=bias), nn.Linear(size, size, bias=False)
        self.k_proj, self.v_proj = (nn.Linear(size, self._kv_heads * head_size, bias=bias) for _ in range(2))
        self.ff_proj, self.up_proj = (nn.Linear(size, inner, bias=False) for _ in range(2))
        self.ff_out = nn.Linear(inner, size, bias=False)
        self.attn_norm, self.ff_norm = _norm(config), _norm(config)
        self.rope = nn.RoPE(head_size, base=config.get("rope_theta", 10000.0))

    def __call__(self, x: mx.array, start: int, index: int, attend: Attend) -> Any:
        normed = self.attn_norm(x)
        queries = self.rope(split_heads(self.q_proj(normed), self._heads), offset=start)
        keys = self.rope(split_heads(self.k_proj(normed), self._kv_heads), offset=start)
        x = x + self.attn_out(
            join_heads(attend(index, queries, keys, split_heads(self.v_proj(normed), self._kv_heads)))
        )
        normed = self.ff_norm(x)
        return x + self.ff_out(activations.swiglu(self.ff_proj(normed), self.up_proj(normed)))


def _norm(config: Config) -> Any:
    return nn.RMSNorm(config["d_model"], config.get("rms_norm_eps", 1e-5))
