"""The parts in which Nomic's BERT and MPNet differ from BERT."""

from functools import cache

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.switch_layers import SwitchMLP

from warmlm.models.families.blocks import top_experts
from warmlm.models.families.layers import Attend, Config, attend_to_all
from warmlm.models.families.layouts import Tensors

# MPNet has 16 buckets on each side of a token. Each starts at one of these distances.
_BUCKET_STARTS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


class RotaryPositions(nn.Module):
    """Nomic's RoPE. With dynamic NTK scaling, its base grows for an input that is longer than those of training."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require(
            rotary_emb_fraction=(1,),
            rotary_emb_interleaved=(False,),
            rotary_emb_scale_base=(None,),
            rotary_head_dim=(False,),
            rope_type=("default", "dynamic"),
        )
        self._base = config["rope_theta"]
        self._factor = config.get("rotary_scaling_factor")
        self._trained_length = config.get("max_trained_positions", 2048)

    def attention(self) -> Attend:
        return self._attend

    def _attend(self, layer: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        *_, length, size = queries.shape
        base = self._base
        if self._factor and length > self._trained_length:
            base *= (self._factor * (length / self._trained_length - 1) + 1) ** (size / (size - 2))
        queries, keys = (
            mx.fast.rope(part, size, traditional=False, base=base, scale=1.0, offset=0) for part in (queries, keys)
        )
        return attend_to_all(layer, queries, keys, values)


class RelativePositions(nn.Module):
    """MPNet's bias on each attention score, which depends on the head and on how far apart the two tokens are."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require(relative_attention_num_buckets=(2 * len(_BUCKET_STARTS),))
        self.bias = mx.zeros((2 * len(_BUCKET_STARTS), config["num_attention_heads"]))

    def attention(self) -> Attend:
        """Return the attention for one pass, whose layers share their biases."""
        bias_for = cache(self._bias_for)

        def attend(layer: int, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
            *_, length, size = queries.shape
            return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=size**-0.5, mask=bias_for(length))

        return attend

    def _bias_for(self, length: int) -> mx.array:
        """Return the biases as [head, query, key]. Each query's row is a window on one list of all the offsets."""
        offsets = np.arange(1 - length, length)  # of a key from its query
        buckets = np.searchsorted(_BUCKET_STARTS, abs(offsets), "right") - 1 + len(_BUCKET_STARTS) * (offsets > 0)
        by_offset = mx.contiguous(self.bias[mx.array(buckets)].T)
        windows = mx.as_strided(by_offset, (len(by_offset), length, length), (len(offsets), 1, 1))
        return mx.contiguous(windows[:, ::-1])


class Mixture(nn.Module):
    """Nomic's mixture of experts. The weights of the chosen experts are not normalised again."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        config.require(
            moe_normalize_expert_weights=(False,),
            num_shared_experts=(0,),
            expert_choice_router=(False,),
            ffn_div=(1,),
            hidden_act=("gelu",),
        )
        size = config["hidden_size"]
        self._chosen = config["num_experts_per_tok"]
        self.router = nn.Linear(size, config["num_experts"], bias=False)
        self.experts = SwitchMLP(size, config["intermediate_size"], config["num_experts"], activation=nn.GELU())
        if config.get("moe_bias", True):
            self.bias = mx.zeros(size)

    def __call__(self, x: mx.array) -> mx.array:
        weights = mx.softmax(self.router(x), axis=-1, precise=True)
        chosen = top_experts(weights, self._chosen)
        outputs = self.experts(x, chosen) * mx.take_along_axis(weights, chosen, axis=-1)[..., None]
        mixed: mx.array = outputs.sum(axis=1) + self.get("bias", 0)
        return mixed


def in_our_layout(tensors: Tensors, inner_size: int) -> Tensors:
    """Split Nomic's joined attention matrix, and make a stack of matrices of each layer's experts."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        if ".Wqkv." in name:
            parts = zip(("query", "key", "value"), mx.split(tensor, 3), strict=True)
            result |= {name.replace("Wqkv", own): part for own, part in parts}
        elif name.endswith((".w1", ".w2")):
            stack = tensor.reshape(-1, inner_size, tensor.shape[-1])
            is_up = name.endswith(".w1")
            result[f"{name[:-2]}fc{name[-1]}.weight"] = stack if is_up else mx.contiguous(stack.swapaxes(1, 2))
        else:
            result[name] = tensor
    return result
