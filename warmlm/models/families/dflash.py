"""The DFlash network: a few Qwen3-style layers that fill a block of masked tokens in one pass.

Each layer attends to the block and to a context made from the target's hidden states.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
from mlx import nn
from mlx_lm.models import qwen3
from mlx_lm.models.rope_utils import initialize_rope

from warmlm.json_types import JsonObject

KeysAndValues = tuple[mx.array, mx.array]


class ContextCache(Protocol):
    """Holds one layer's keys and values of the context."""

    @property
    def offset(self) -> int | mx.array: ...

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> object: ...


@dataclass(frozen=True)
class DFlashConfig:
    raw: JsonObject

    @classmethod
    def from_dict(cls, raw: JsonObject) -> "DFlashConfig":
        """Checkpoints keep some settings at the top, and some under `dflash_config`."""
        return cls({**raw, **raw.get("dflash_config", {})})

    def __getitem__(self, name: str) -> Any:
        return self.raw[name]

    def get(self, name: str, default: object = None) -> Any:
        return default if self.raw.get(name) is None else self.raw[name]


class _Attention(nn.Module):
    def __init__(self, config: DFlashConfig, sliding: bool) -> None:
        super().__init__()
        hidden = config["hidden_size"]
        size = config["head_dim"]
        queries = config["num_attention_heads"] * size
        keys = config["num_key_value_heads"] * size
        self.q_proj = nn.Linear(hidden, queries, bias=False)
        self.o_proj = nn.Linear(queries, hidden, bias=False)
        self.k_proj = nn.Linear(hidden, keys, bias=False)
        self.v_proj = nn.Linear(hidden, keys, bias=False)
        self.q_norm = nn.RMSNorm(size, config["rms_norm_eps"])
        self.k_norm = nn.RMSNorm(size, config["rms_norm_eps"])
        scaling = config.get("rope_parameters") or config.get("rope_scaling")
        base = config.get("rope_theta", (scaling or {}).get("rope_theta", 10000.0))
        self.rope = initialize_rope(size, base, False, scaling, config["max_position_embeddings"])
        self.size = size
        self.window = config["sliding_window"] if sliding else None
        self.causal = config.get("is_causal", sliding)

    def keys_and_values(self, x: mx.array, position: int | mx.array) -> KeysAndValues:
        return self.rope(self.k_norm(self._heads(self.k_proj(x))), offset=position), self._heads(self.v_proj(x))

    def __call__(self, x: mx.array, context: KeysAndValues) -> mx.array:
        known = context[0].shape[2]
        count = x.shape[1]
        queries = self.rope(self.q_norm(self._heads(self.q_proj(x))), offset=known)
        first = max(0, known - self.window + 1) if self.window else 0
        keys, values = (
            mx.concatenate([old[:, :, first:], new.astype(old.dtype)], axis=2)
            for old, new in zip(context, self.keys_and_values(x, known), strict=True)
        )
        mask: str | mx.array | None = "causal" if self.causal else None
        if self.window:  # it limits the context only
            query = mx.arange(known, known + count)[:, None]
            key = mx.arange(first, known + count)
            mask = mx.where(key < known, query - key < self.window, (key <= query) | (not self.causal))
        output = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self.size**-0.5, mask=mask)
        projected: mx.array = self.o_proj(output.swapaxes(1, 2).reshape(1, count, -1))
        return projected

    def _heads(self, x: mx.array) -> mx.array:
        return x.reshape(*x.shape[:2], -1, self.size).swapaxes(1, 2)


class _Layer(nn.Module):
    def __init__(self, config: DFlashConfig, sliding: bool) -> None:
        super().__init__()
        hidden = config["hidden_size"]
        eps = config["rms_norm_eps"]
        self.self_attn = _Attention(config, sliding)
        self.mlp = qwen3.MLP(hidden, config["intermediate_size"])
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)

    def __call__(self, x: mx.array, context: KeysAndValues) -> mx.array:
        x = x + self.self_attn(self.input_layernorm(x), context)
        update: mx.array = self.mlp(self.post_attention_layernorm(x))
        return x + update


class DFlash(nn.Module):
    """The drafter has no embedding and no output layer: it borrows the target's."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config["hidden_size"]
        eps = config["rms_norm_eps"]
        kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
        self.fc = nn.Linear(len(config["target_layer_ids"]) * hidden, hidden, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden, eps)
        self.norm = nn.RMSNorm(hidden, eps)
        self.layers = [_Layer(config, kind == "sliding_attention") for kind in kinds]

    def extend_context(self, hidden: list[mx.array], caches: Sequence[ContextCache]) -> None:
        """Add tokens to the context, given the target's hidden states of them."""
        context = self.hidden_norm(self.fc(mx.concatenate(hidden, axis=-1)))
        for layer, cache in zip(self.layers, caches, strict=True):
            cache.update_and_fetch(*layer.self_attn.keys_and_values(context, cache.offset))

    def __call__(self, embedded: mx.array, contexts: list[KeysAndValues]) -> mx.array:
        """Return the hidden states of a block's masks. The block is the latest token, and then those masks."""
        x = embedded * self.config.get("input_embedding_scale", 1.0)
        for layer, context in zip(self.layers, contexts, strict=True):
            x = layer(x, context)
        masks: mx.array = self.norm(x[:, 1:])
        return masks
