"""Quantises a model's weights to MLX's affine format."""

from mlx import nn

BITS = (3, 4, 5, 6, 8)
GROUP_SIZE = 64
_SMALL_GROUP_SIZE = 32  # for a layer whose width the usual group does not divide


def quantize(model: nn.Module, bits: int) -> None:
    """Round each weight to the nearest level, lazily."""

    def format_of(path: str, layer: nn.Module) -> bool | dict[str, int]:
        if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % _SMALL_GROUP_SIZE:
            return False
        if layer.weight.shape[-1] % GROUP_SIZE:
            return {"group_size": _SMALL_GROUP_SIZE, "bits": bits}
        # Some models keep their sensitive layers, such as routers, at more bits.
        return getattr(model, "quant_predicate", None) is None or model.quant_predicate(path, layer)

    nn.quantize(model, group_size=GROUP_SIZE, bits=bits, class_predicate=format_of)
