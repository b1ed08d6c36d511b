"""Loads a vision encoder's weights, as transformers saves them or as mlx-vlm converts them."""

import mlx.core as mx
from mlx import nn

from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.quantize.rounding import match_stored_formats
from warmlm.models.weights import weights_of

_CHANNELS = 3


def load_weights(encoder: nn.Module, checkpoint: Checkpoint, prefixes: tuple[tuple[str, str], ...]) -> None:
    """Give the encoder its lazy weights. Raise `ValueError` if one is missing, or has the wrong shape."""
    stored = {}
    for name, tensor in checkpoint.tensors().items():
        name = name.removeprefix("model.")
        for prefix, own_prefix in prefixes:
            if name.startswith(prefix):
                stored[own_prefix + name.removeprefix(prefix)] = tensor
                break
    mode = (checkpoint.config.stated.get("quantization") or {}).get("mode", "affine")
    match_stored_formats(encoder, stored, mode)
    names = list(weights_of(encoder))
    missing = [name for name in names if name not in stored]
    if missing:
        raise ValueError(f"it lacks {len(missing)} of the encoder's {len(names)} tensors, such as {missing[0]}")
    encoder.load_weights([(name, _as_matrix(stored[name])) for name in names])
    encoder.eval()


def _as_matrix(tensor: mx.array) -> mx.array:
    """Turn the kernel of a convolution that cuts patches into a linear layer's weight. Leave other tensors alone."""
    if tensor.ndim < 4:
        return tensor
    if tensor.shape[-1] == _CHANNELS:  # MLX puts the channels last, and PyTorch first
        tensor = mx.moveaxis(tensor, -1, 1)
    return tensor.flatten(1)
