"""Mixins that replace one block of an mlx-lm model with transformers' arithmetic. They keep the block's weights."""

import mlx.core as mx
from mlx import nn


class TanhGeluMLP(nn.Module):
    """StarCoder's MLP, with the tanh form of GELU that it was trained with."""

    def __call__(self, x: mx.array) -> mx.array:
        output: mx.array = self.c_proj(nn.gelu_approx(self.c_fc(x)))
        return output


class GatedTanhGeluMLP(nn.Module):
    """The first Gemma's MLP, with the tanh form of GELU that it was trained with."""

    def __call__(self, x: mx.array) -> mx.array:
        output: mx.array = self.down_proj(nn.gelu_approx(self.gate_proj(x)) * self.up_proj(x))
        return output


class SoftCappedLogits(nn.Module):
    def __call__(self, *arguments: object, **options: object) -> mx.array:
        logits: mx.array = mx.tanh(super().__call__(*arguments, **options) / self.soft_cap) * self.soft_cap
        return logits


class DividedLogits(nn.Module):
    def __call__(self, *arguments: object, **options: object) -> mx.array:
        logits: mx.array = super().__call__(*arguments, **options) / self.logit_divisor
        return logits


class JambaExperts(nn.Module):
    """Weights each chosen expert by its probability among all experts, which mlx-lm scales to add up to 1."""

    def __call__(self, x: mx.array) -> mx.array:
        probabilities = mx.softmax(self.router(x), axis=-1, precise=True)
        chosen = top_experts(probabilities, self.num_experts_per_tok)
        return _weighted_sum(self.switch_mlp(x, chosen), mx.take_along_axis(probabilities, chosen, axis=-1))


class ErnieExperts(nn.Module):
    """Chooses experts with the bias that balances their load, which mlx-lm drops. It does not change their weights."""

    def __call__(self, x: mx.array) -> mx.array:
        probabilities = self.gate_act(self.gate(x).astype(mx.float32))
        chosen = top_experts(probabilities + self.selection_bias, self.k)
        weights = mx.take_along_axis(probabilities, chosen, axis=-1)
        weights = weights / mx.maximum(weights.sum(axis=-1, keepdims=True), 1e-12)
        routed = _weighted_sum(self.switch_mlp(x, chosen), weights)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class GroupedGatedNorm(nn.Module):
    """Mamba 2's gated norm, which normalises each group of channels by itself."""

    def __call__(self, x: mx.array, gate: mx.array) -> mx.array:
        if not self.norm_before_gate:
            x = x * nn.silu(gate)
        groups = mx.fast.rms_norm(mx.unflatten(x, -1, (self.n_groups, -1)), None, self.eps)
        normalized: mx.array = groups.flatten(-2) * self.weight
        return normalized * nn.silu(gate) if self.norm_before_gate else normalized


def top_experts(scores: mx.array, count: int) -> mx.array:
    return mx.argpartition(-scores, kth=count - 1, axis=-1)[..., :count]


def _weighted_sum(outputs: mx.array, weights: mx.array) -> mx.array:
    return (outputs * weights[..., None]).sum(axis=-2).astype(outputs.dtype)
