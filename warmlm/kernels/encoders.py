"""What encoders of text and images need beyond a decoder's kernels: layer norm, GELU, patches and odd heads."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from warmlm.kernels.backend import native
from warmlm.kernels.hooks import ATTENTION, Overrides
from warmlm.kernels.layers import repack
from warmlm.kernels.ops import overrides_for

_GELUS = {"none": "gelu", "precise": "gelu_tanh", "tanh": "gelu_tanh", "fast": "gelu_sigmoid"}


def repack_encoder(model: nn.Module, tier: Any, rehearse: Callable[[], object]) -> int:
    """As `repack`."""
    for layer in model.modules():
        if type(layer) is nn.LayerNorm and "weight" in layer:
            layer.__class__, layer.tier = _LayerNorm, tier
        elif type(layer) is nn.GELU:
            layer.__class__, layer.tier = _Gelu, tier
        elif type(layer) is nn.Conv2d and _cuts_patches(layer):
            _Patches.adopt(layer)
    return repack(model, tier, rehearse)


def encoder_overrides(tier: Any) -> Overrides:
    overrides = overrides_for(tier)

    def attention(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> Any:
        size = v.shape[-1]
        if padding := -size % native().HEAD_MULTIPLE:  # SigLIP's heads have 72 numbers; zeros change no score
            q, k, v = (mx.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, padding)]) for part in (q, k, v))
        output = overrides[ATTENTION](q, k, v, **options)
        return output[..., :size] if padding and output is not None else output

    return {**overrides, ATTENTION: attention}


class _LayerNorm(nn.LayerNorm):
    def __call__(self, x: mx.array) -> Any:
        return self.tier.layer_norm(x.astype(mx.float32), self.weight, self.get("bias"), self.eps)


class _Gelu(nn.GELU):
    def __call__(self, x: mx.array) -> Any:
        return self.tier.activate(native().Activation[_GELUS[self._approx]], x.astype(mx.float32), None)


class _Patches(nn.Conv2d):
    """A convolution whose windows don't overlap is a linear layer over them."""

    @classmethod
    def adopt(cls, layer: Any) -> None:
        linear = nn.Linear(1, 1, bias=False)
        linear.weight = layer.weight.flatten(1)
        if "bias" in layer:
            linear.bias = layer.pop("bias")
        layer.weight = mx.zeros(0)  # models read the type of their activations from here
        layer.__class__, layer.linear = cls, linear

    def __call__(self, x: mx.array) -> Any:
        (batch, height, width, channels), (tall, wide) = x.shape, self.stride
        rows, columns = height // tall, width // wide
        cut = x[:, : rows * tall, : columns * wide].reshape(batch, rows, tall, columns, wide * channels)
        return self.linear(cut.swapaxes(2, 3).reshape(batch, rows, columns, -1))


def _cuts_patches(layer: Any) -> bool:
    plain = layer.groups == 1 and not any(layer.padding) and layer.dilation in (1, (1, 1))
    return bool(plain and tuple(layer.stride) == tuple(layer.weight.shape[1:3]))
