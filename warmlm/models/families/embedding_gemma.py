"""EmbeddingGemma: Gemma 3's layers, with attention in both directions, behind the interface that BERT has."""

from functools import cache

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models import gemma3_text

from warmlm.models.families.inputs import within_inputs
from warmlm.models.families.layers import Attend, Config, Ints, join_heads, split_heads
from warmlm.models.families.layouts import Tensors, renamed

_RENAMES = {r"^(?=embed_tokens\.|layers\.|norm\.)": "model."}  # it is published without a head, and so without "model."


class EmbeddingGemma(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        if not config.get("use_bidirectional_attention"):
            raise ValueError("its attention is causal, and warmlm has only EmbeddingGemma's kind of Gemma embedder")
        config.require(attn_logit_softcapping=(None,), hidden_activation=("gelu_pytorch_tanh",))
        self.model = gemma3_text.Gemma3Model(gemma3_text.ModelArgs.from_dict(config))

    def __call__(self, tokens: Ints, positions: Ints, attend: Attend, type_ids: Ints | None = None) -> mx.array:
        """Return the hidden states, as [token, size]. It has its own attention, for RoPE and the sliding window."""
        attend = within_inputs(positions, self._attention())
        x = self.model.embed_tokens(mx.array(tokens)) * self.model.args.hidden_size**0.5
        for index, layer in enumerate(self.model.layers):
            own = layer.self_attn
            normed = layer.input_layernorm(x)
            queries = split_heads(own.q_proj(normed), own.n_heads)
            keys = split_heads(own.k_proj(normed), own.n_kv_heads)
            values = split_heads(own.v_proj(normed), own.n_kv_heads)
            attended = attend(index, own.q_norm(queries), own.k_norm(keys), values)
            x = x + layer.post_attention_layernorm(own.o_proj(join_heads(attended)))
            x = x + layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(x)))
        hidden: mx.array = self.model.norm(x)
        return hidden

    def _attention(self) -> Attend:
        """Return the attention for one pass, whose sliding layers share their masks."""
        window_for = cache(self._window_for)

        def attend(index: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
            own = self.model.layers[index].self_attn
            mask = window_for(queries.shape[2]) if own.is_sliding else None
            queries, keys = own.rope(queries), own.rope(keys)
            return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=own.scale, mask=mask)

        return attend

    def _window_for(self, length: int) -> mx.array | None:
        """The window is centred on its token, so it reaches half of its size each way."""
        reach = self.model.window_size // 2
        if length <= reach + 1:
            return None
        return mx.array(np.tri(length, k=reach, dtype=bool) & ~np.tri(length, k=-reach - 1, dtype=bool))

    def sanitize(self, weights: Tensors) -> Tensors:
        return {name: tensor for name, tensor in renamed(weights, _RENAMES).items() if name.startswith("model.")}
