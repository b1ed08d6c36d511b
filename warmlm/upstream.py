"""Lists the internals of MLX and mlx-lm that warmlm relies on, and checks them when a model loads.

Python lets us assign to an attribute that nothing reads, or search for one that no module has. So without the check,
a release that renames one would give wrong logits and no error. Names with an underscore are used only in this module.
Importing this module is cheap: it imports neither library.
"""

import ast
import dis
import gc
import os
import resource
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from warmlm.errors import StartupError
from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

# Each module or class that any model needs, with the names in it. A class's names include its instances' attributes.
COMMON_NAMES = {
    "mlx.nn:QuantizedLinear": "bits group_size mode",
    "mlx.nn:RMSNorm": "eps",
    "mlx.nn:RoPE": "base dims scale traditional",
    "mlx.nn.layers.activations": "gelu gelu_approx gelu_fast_approx silu",
    "mlx_lm.models.activations": "swiglu",
    "mlx_lm.models.base": "create_attention_mask create_causal_mask",
    "mlx_lm.models.bitlinear_layers": "bitnet_quantize",
    "mlx_lm.models.cache": "make_prompt_cache",
    "mlx_lm.models.cache:ArraysCache": "cache",
    "mlx_lm.models.cache:CacheList": "caches",
    "mlx_lm.models.cache:ChunkedKVCache": "chunk_size maybe_trim_front start_position",
    "mlx_lm.models.cache:KVCache": "keys make_mask offset update_and_fetch values",
    "mlx_lm.models.cache:RotatingKVCache": "keep max_size",
    "mlx_lm.models.gated_delta": "gated_delta_ops",
    "mlx_lm.models.mla": "MultiLinear QuantizedMultiLinear",
    "mlx_lm.models.rope_utils": "initialize_rope",
    "mlx_lm.models.rope_utils:Llama3RoPE": "_freqs",
    "mlx_lm.models.rope_utils:SuScaledRoPE": "_freqs _scale dim",
    "mlx_lm.models.rope_utils:YarnRoPE": "_freqs dims mscale traditional",
    "mlx_lm.models.ssm": "compute_dt ssm_attn",
    "mlx_lm.models.switch_layers": "SwiGLU SwitchLinear SwitchMLP",
    "mlx_lm.models.switch_layers:QuantizedSwitchLinear": "global_scale",
    # These stand for the conventions that all families follow.
    "mlx_lm.models.llama:Attention": "rope",
    "mlx_lm.models.llama:Model": "args make_cache sanitize shard",
    "mlx_lm.models.llama:TransformerBlock": "use_sliding",
    "mlx_lm.models.qwen3_moe:Model": "quant_predicate",
}

_QWEN3_5 = {"qwen3_5:Qwen3_5TextModel": "ssm_idx"}
# The same for single families, by model type without "_text". The paths are inside `mlx_lm.models`.
FAMILY_NAMES = {
    "deepseek_v2": {"deepseek_v2:DeepseekV2YarnRotaryEmbedding": "_freqs mscale"},
    "deepseek_v3": {"deepseek_v3:DeepseekV3Attention": "rope"},
    "ernie4_5_moe": {"ernie4_5_moe:Ernie4_5_MoeMLP": "gate gate_act k shared_experts switch_mlp"},
    "falcon_h1": {
        "falcon_h1:FalconH1Attention": "k_proj scale",
        "falcon_h1:FalconH1RMSNormGated": "n_groups norm_before_gate variance_epsilon",
    },
    "gemma": {"gemma:MLP": "gate_proj"},
    "gemma3": {
        "gemma3_text:Attention": "is_sliding n_heads n_kv_heads rope scale",
        "gemma3_text:Gemma3Model": "window_size",
    },
    "gemma4": {"gemma4_text:Gemma4TextModel": "embed_scale"},
    "glm": {"glm:GLMAttention": "head_dim rope"},
    "glm4_moe_lite": {"glm4_moe_lite:Glm4MoeLiteAttention": "kv_a_layernorm rope"},
    "gpt_bigcode": {"gpt_bigcode:MLP": "c_fc"},
    "granitemoehybrid": {
        "granitemoehybrid:GraniteMoeHybridMamba2Mixer": "n_groups norm",
        "granitemoehybrid:GraniteMoeHybridRMSNormGated": "eps",
    },
    "jamba": {"jamba:JambaSparseMoeBlock": "num_experts_per_tok router switch_mlp"},
    "mamba2": {"mamba2:Mamba2Block": "n_groups norm", "mamba2:MambaRMSNormGated": "eps"},
    "ministral3": {"ministral3:TransformerBlock": "use_sliding"},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "recurrent_gemma": {"recurrent_gemma:RMSNorm": "eps"},
    "starcoder2": {"starcoder2:MLP": "c_fc"},
}


_import_lock = threading.RLock()


class UnsupportedVersion(StartupError):
    """The installed MLX or mlx-lm lacks something that warmlm relies on."""

    def __init__(self, package: str, missing: str) -> None:
        from importlib.metadata import version  # slow to import

        super().__init__(
            f"{package} {version(package)} has no {missing}, which warmlm relies on; "
            f"install an earlier {package}, or a later warmlm."
        )


class _UninitialisedPackage(ModuleType):
    """A package whose initialiser has not run. It runs when a program asks for one of the package's names."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name not in ("__all__", "__version__"):  # tools look for these in every module
            raise AttributeError(name)
        spec = self.__spec__
        assert spec and spec.loader
        with _import_lock:
            self.__class__ = ModuleType  # type: ignore[assignment]
            spec.loader.exec_module(self)
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("convert", "generate"):  # mlx-lm's initialiser hides these submodules behind functions
            super().__setattr__(name, value)


def defer_initialiser(package: str) -> None:
    """Let a package's modules be imported without all that its initialiser imports."""
    if package not in sys.modules:
        module = module_from_spec(_spec_of(package))
        module.__class__ = _UninitialisedPackage
        sys.modules.setdefault(package, module)


def import_mlx_lm() -> None:
    """Import mlx-lm's model code and check it. Its initialiser would bring in transformers, which takes seconds."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # as mlx-lm does; otherwise it warns that PyTorch is missing
    defer_initialiser("mlx_lm")
    for path, names in COMMON_NAMES.items():
        _require(path, names)


def import_mlx_lm_utils() -> ModuleType:
    """Import `mlx_lm.utils`, which is slow. A plain import sets the open-file limit, and raises if it may not."""
    with _import_lock:
        real = resource.setrlimit
        resource.setrlimit = lambda *_: None
        try:
            return import_module("mlx_lm.utils")
        finally:
            resource.setrlimit = real


@cache
def _spec_of(package: str) -> ModuleSpec:
    spec = find_spec(package)
    if not spec:
        raise ModuleNotFoundError(f"No module named {package!r}")
    return spec


def model_module(model_type: str, architectures: Iterable[str]) -> str | None:
    """Return the name of the module in `mlx_lm.models` that has a model, or None. It imports nothing."""
    by_type, by_architecture = _remappings()
    remapped = (by_architecture.get((model_type, architecture)) for architecture in architectures)
    name = next(filter(None, remapped), by_type.get(model_type, model_type))
    return name if name in _model_modules() else None


@cache
def _model_modules() -> set[str]:
    folder = Path(str(_spec_of("mlx_lm").origin)).with_name("models")
    return {name.removesuffix(".py") for name in os.listdir(folder)}


@cache
def _remappings() -> tuple[dict[str, str], dict[tuple[str, str], str]]:
    """Read mlx-lm's tables of other names for its models from the start of `mlx_lm.utils`, without importing it."""
    source = Path(str(_spec_of("mlx_lm").origin)).with_name("utils.py").read_bytes()
    tables = {}
    for statement in ast.parse(source.partition(b"\ndef ")[0]).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name.endswith("_REMAPPING"):
                tables[name] = ast.literal_eval(value)
    try:
        return tables["MODEL_REMAPPING"], tables["MODEL_ARCHITECTURE_REMAPPING"]
    except KeyError as error:
        raise UnsupportedVersion("mlx-lm", f"mlx_lm.utils.{error.args[0]}") from None


def require_family(family: str) -> None:
    """Raise `UnsupportedVersion` unless mlx-lm has the names that warmlm uses for this family."""
    for path, names in FAMILY_NAMES.get(family, {}).items():
        _require(f"mlx_lm.models.{path}", names)


def _require(path: str, names: str) -> None:
    package = "mlx-lm" if path.startswith("mlx_lm") else "mlx"
    dotted = path.replace(":", ".")
    try:
        owner = resolve_name(path)
    except (ImportError, AttributeError):
        raise UnsupportedVersion(package, dotted) from None
    for name in names.split():
        if not hasattr(owner, name) and not (isinstance(owner, type) and _assigns(owner, name)):
            raise UnsupportedVersion(package, f"{dotted}.{name}")


def _assigns(kind: type, attribute: str) -> bool:
    """Return whether a method of the class sets this attribute. That needs no instance, and so no configuration."""
    methods = [each for base in kind.__mro__ for each in vars(base).values() if isinstance(each, FunctionType)]
    return any(
        instruction.opname == "STORE_ATTR" and instruction.argval == attribute
        for method in methods
        if attribute in method.__code__.co_names
        for instruction in dis.get_instructions(method)
    )


def model_classes(config: JsonObject) -> tuple[type, Any]:
    """Return mlx-lm's `Model` and `ModelArgs` for a configuration."""
    architectures = config.get("architectures") or ()
    name = model_module(config["model_type"], [architectures] if isinstance(architectures, str) else architectures)
    if not name:
        raise ValueError(f"it has no model of the type {config['model_type']}")
    module = import_module(f"mlx_lm.models.{name}")
    return module.Model, module.ModelArgs


def unwrap_tokenizer(wrapper: Any) -> Any:
    """Return the transformers tokenizer inside mlx-lm's `TokenizerWrapper`."""
    _require("mlx_lm.tokenizer_utils:TokenizerWrapper", "_tokenizer")
    return wrapper._tokenizer


def is_yarn(module: "nn.Module") -> bool:
    return hasattr(module, "mscale") and hasattr(module, "_freqs")  # DeepSeek V2 has a class of its own


def set_rope_periods(rope: "nn.Module", periods: "mx.array") -> None:
    """Set a scaled RoPE's inverse frequencies, one for each pair of dimensions."""
    rope._freqs = periods


def set_long_rope_scale(rope: "nn.Module", scale: float) -> None:
    rope._scale = scale


def source_of_compiled(transformed: object) -> Callable[..., object] | None:
    """Return the function that `mx.compile` was given, or None for another transform, such as `mx.grad`.

    MLX has no attribute for it, but shows the garbage collector its class, captured inputs and outputs, and source.
    """
    match gc.get_referents(transformed):
        case [_, None, None, source]:
            plain: Callable[..., object] = source
            return plain
    return None
