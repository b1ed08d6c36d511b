"""Tells from a `quantization_config` how the weights are stored, and whether we read that. Importing this is cheap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from warmlm.errors import StartupError
from warmlm.json_types import JsonObject

PACKED_BITS = (2, 4, 8)  # these fill a 32-bit word in the same way in every library

_MLX_LM_METHODS = ("bitnet", "mxfp4")
# These families are published in a layout of their own, which mlx-lm reads with these methods.
_MLX_LM_FAMILIES = {
    "deepseek_v41": ("fp8",),
    "kimi_k3": ("compressed-tensors",),
    "mimo_v2_flash": ("fp8",),
    "minimax_m3_vl": ("mxfp8", "fp8"),
    "muse_spark": ("modelopt",),
}
_COMPRESSED_FORMATS = (
    "float-quantized",
    "int-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "pack-quantized",
)
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_AUTOROUND_LAYOUTS = {
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:gptqmodel": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:auto_gptq": {"quant_method": "gptq", "checkpoint_format": "gptq"},
    "auto_round:auto_awq": {"quant_method": "awq"},
}

# "scaled" has a scale beside each weight, under transformers' names. "mlx-lm" is left to mlx-lm.
Layout = Literal["scaled", "gptq", "awq", "mlx-lm", "unsupported"]


@dataclass(frozen=True)
class Scheme:
    name: str  # for messages
    layout: Layout
    bits: int | None = 0  # once loaded: None for weights that are decoded to floats, and 0 if it is not known
    block: tuple[int, ...] = ()  # the rows and columns that share a scale, for FP8
    group_size: int = 0  # the columns that share a scale, for integers; 0 is a whole row
    zero_offset: int = 0  # what the file has subtracted from each zero point


def scheme_of(config: JsonObject) -> Scheme | None:
    """Return how another library has stored the weights, or None if they are plain or in one of MLX's formats."""
    text = config.get("text_config")
    stated = config.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)
    if config.get("quantization") or not stated:
        return None
    try:
        method = _method_of(stated)
        family = str(config.get("model_type")).removesuffix("_text")
        # A model's own code may read any layout, but leaves AWQ and GPTQ to the loader.
        has_own_reader = config.get("model_file") and method not in ("awq", "gptq")
        if method in _MLX_LM_METHODS or method in _MLX_LM_FAMILIES.get(family, ()) or has_own_reader:
            return Scheme(method, "mlx-lm", int(stated.get("bits", 0)))
        return _READERS[method](stated) if method in _READERS else _unsupported(method)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        return _unsupported("a quantization_config that is not valid")


def unreadable(model: str, scheme: Scheme | None, reason: str = "warmlm does not read that") -> StartupError:
    """Return the error for weights that can't be loaded in the format that they have."""
    stored = f"is quantised with {scheme.name}" if scheme else "is quantised"
    remedy = "serve the unquantised model with --quantize, or a GGUF or MLX version of it"
    return StartupError(f"{model} {stored}, but {reason}; {remedy}.")


def _method_of(stated: JsonObject) -> str:
    if stated.get("quant_method"):
        return str(stated["quant_method"]).lower()
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in stated.get("quantization", stated):
        return "modelopt"
    return "a quantization_config that has no quant_method"


def _unsupported(name: str) -> Scheme:
    return Scheme(name[:100], "unsupported")


def _sizes(stated: object) -> tuple[int, ...]:
    """Read a block's rows and columns, if any are stated."""
    if stated is None:
        return ()
    if not isinstance(stated, list) or len(stated) != 2 or min(map(int, stated)) < 1:
        raise ValueError("a block has rows and columns")
    return tuple(map(int, stated))


def _fp8(stated: JsonObject) -> Scheme:
    return Scheme("FP8", "scaled", None, _sizes(stated.get("weight_block_size")))


def _modelopt(stated: JsonObject) -> Scheme:
    algorithm = stated.get("quantization", stated).get("quant_algo")  # hf_quant_config.json nests its settings
    name = f"ModelOpt's {algorithm}"
    return Scheme(name, "scaled", None) if algorithm in _MODELOPT_FP8 else _unsupported(name)


def _gptq(stated: JsonObject) -> Scheme:
    bits = int(stated["bits"])
    layout = str(stated.get("checkpoint_format") or stated.get("format") or "gptq").lower()
    if stated.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        return _unsupported(f"GPTQ in the {layout} layout")
    if bits not in PACKED_BITS:
        return _unsupported(f"GPTQ at {bits} bits")
    if stated.get("rotation") or stated.get("adapter"):
        return _unsupported("GPTQ with a rotation or an adapter")
    group_size = max(0, int(stated.get("group_size", 128)))
    if stated.get("desc_act") and group_size and not stated.get("static_groups"):
        return _unsupported("GPTQ in activation order (desc_act)")
    return Scheme("GPTQ", "gptq", bits, group_size=group_size, zero_offset=1 if layout == "gptq" else 0)


def _awq(stated: JsonObject) -> Scheme:
    bits = int(stated.get("bits", 4))
    layout = str(stated.get("version") or stated.get("format") or stated.get("checkpoint_format") or "gemm").lower()
    if stated.get("backend") == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        return _unsupported(f"AWQ in the {layout} layout")
    if bits != 4:
        return _unsupported(f"AWQ at {bits} bits")
    return Scheme("AWQ", "awq", bits, group_size=max(0, int(stated.get("group_size", 128))))


def _autoround(stated: JsonObject) -> Scheme:
    """AutoRound packs integers as GPTQ or AWQ does."""
    packing = stated.get("packing_format", "auto_round:auto_gptq")
    if packing not in _AUTOROUND_LAYOUTS or stated.get("data_type", "int") != "int":
        return _unsupported(f"AutoRound's {stated.get('data_type', 'int')} in the {packing} layout")
    equivalent = stated | _AUTOROUND_LAYOUTS[packing]
    scheme = _READERS[equivalent["quant_method"]](equivalent)
    return replace(scheme, name=f"AutoRound's {scheme.name}")


def _compressed_tensors(stated: JsonObject) -> Scheme:
    if stated.get("transform_config"):
        return _unsupported("compressed-tensors' transforms")
    sparsity = (stated.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        return _unsupported(f"compressed-tensors' {sparsity}")
    groups = [group for group in (stated.get("config_groups") or {}).values() if group.get("weights")]
    for group in groups:
        name = group.get("format") or stated["format"]
        weights = group["weights"]
        if name not in _COMPRESSED_FORMATS:
            return _unsupported(f"compressed-tensors' {name}")
        if weights["num_bits"] not in PACKED_BITS or (name == "pack-quantized" and weights.get("type") == "float"):
            return _unsupported(f"compressed-tensors' {name} at {weights['num_bits']} bits")
        if weights.get("actorder") in (True, "group", "dynamic"):
            return _unsupported("compressed-tensors' activation order (actorder)")
    schemes = [group["weights"] for group in groups]
    kept_bits = [each["num_bits"] for each in schemes if (each.get("type"), each["num_bits"]) != ("float", 8)]
    block = next((each["block_structure"] for each in schemes if each.get("block_structure")), None)
    group_size = next((int(each["group_size"]) for each in schemes if each.get("group_size")), 0)
    name = f"compressed-tensors' {stated.get('format')}"[:100]
    return Scheme(name, "scaled", min(kept_bits, default=None), _sizes(block), max(0, group_size))


_READERS: dict[str, Callable[[JsonObject], Scheme]] = {
    "auto-round": _autoround,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp8": _fp8,
}
