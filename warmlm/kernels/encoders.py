"""Packs an encoder's weights, including the convolution that cuts an image into patches."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from warmlm.kernels.layers import repack


def repack_encoder(model: nn.Module, tier: Any, rehearse: Callable[[], object], may_round: bool = False) -> int:
    """Do what `repack` does, after turning patch embeddings into linear layers."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and _cuts_patches(layer):
            _Patches.adopt(layer)
    return repack(model, tier, rehearse, may_round=may_round)


class _Patches(nn.Conv2d):
    """A convolution whose windows don't overlap is a linear layer over them."""

    @classmethod
    def adopt(cls, layer: nn.Conv2d) -> None:
        linear = nn.Linear(1, 1, bias=False)
        linear.weight = layer.weight.flatten(1)
        if "bias" in layer:
            linear.bias = layer.pop("bias")
        layer.weight = mx.zeros(0)  # models read the type of their activations from here
        layer.linear = linear
        layer.__class__ = cls

    def __call__(self, x: mx.array) -> mx.array:
        batch, height, width, channels = x.shape
        tall, wide = self.stride
        rows = height // tall
        columns = width // wide
        cut = x[:, : rows * tall, : columns * wide].reshape(batch, rows, tall, columns, wide * channels)
        embedded: mx.array = self.linear(cut.swapaxes(2, 3).reshape(batch, rows, columns, -1))
        return embedded


def _cuts_patches(layer: nn.Conv2d) -> bool:
    plain = layer.groups == 1 and not any(layer.padding) and layer.dilation in (1, (1, 1))
    return bool(plain and tuple(layer.stride) == tuple(layer.weight.shape[1:3]))
