"""Builds a model from its folder with mlx-lm, lazily: no weight is read yet."""

from pathlib import Path
from typing import Any

from mlx import nn
from mlx_lm.utils import load_model

from warmlm.errors import StartupError, one_line
from warmlm.inference.drafters.dflash_model import ARCHITECTURE, DFlash, DFlashConfig
from warmlm.inference.hub import read_json


def is_dflash(folder: Path) -> bool:
    return ARCHITECTURE in (read_json(folder / "config.json").get("architectures") or ())


def build_model(name: str, folder: Path, bits: int | None, *, trust_remote_code: bool) -> Any:
    if read_json(folder / "config.json").get("model_file") and not trust_remote_code:
        raise StartupError(f"{name} brings its own Python code; pass --trust-remote-code if you trust it.")
    classes: dict[str, Any] = {"get_model_classes": lambda config: (DFlash, DFlashConfig)} if is_dflash(folder) else {}
    try:
        model, config = load_model(folder, lazy=True, trust_remote_code=trust_remote_code, **classes)
    except Exception as error:
        raise StartupError(f"mlx-lm can't load {name}: {one_line(error)}.") from None
    if bits and not config.get("quantization"):
        _quantize(model, bits)
    return model


def quantized_bits(folder: Path) -> int | None:
    config = read_json(folder / "config.json")
    settings = config.get("quantization") or config.get("quantization_config")
    return settings.get("bits", 0) if isinstance(settings, dict) else None


def _quantize(model: Any, bits: int) -> None:
    def settings(path: str, layer: Any) -> bool | dict[str, int]:
        if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % 32:
            return False
        if layer.weight.shape[-1] % 64:
            return {"group_size": 32, "bits": bits}
        # Some models keep their sensitive layers, such as routers, at more bits.
        return getattr(model, "quant_predicate", None) is None or model.quant_predicate(path, layer)

    nn.quantize(model, group_size=64, bits=bits, class_predicate=settings)
