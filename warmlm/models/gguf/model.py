"""Builds an mlx-lm model around a GGUF file's tensors."""

import copy
import logging
import math
import re
from collections import Counter

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm.models.rope_utils import Llama3RoPE

from warmlm.models.checkpoint import ReadOptions
from warmlm.models.families.table import classes_for
from warmlm.models.files import Json
from warmlm.models.gguf import blocks
from warmlm.models.gguf.architectures import Architecture
from warmlm.models.gguf.metadata import Source
from warmlm.models.gguf.tensors import FLOAT_TYPES, Restorer, Tensor, read_tensor, tiles_value_heads
from warmlm.models.weights import weights_of

log = logging.getLogger(__name__)

# RoPE's factors are part of the configuration. Ollama's files may also hold a vision encoder and a draft head.
_NOT_WEIGHTS = re.compile(r"rope_f\w+\.weight|(v|a|mm|mtp)\..+")
# A file may store these though the model has no use for them: the head of an embedder, and unused shared KV.
_OPTIONAL = re.compile(r"lm_head\.weight|.+\.self_attn\.(k_proj|v_proj|k_norm)\.weight")


class Builder:
    """Builds one file's model. It raises `ValueError` if the tensors do not fit the configuration."""

    def __init__(self, architecture: Architecture, source: Source, config: Json, options: ReadOptions) -> None:
        self._architecture = architecture
        self._source = source
        self._config = config
        self._options = options
        layers = config["num_hidden_layers"]
        draft_head = tuple(f"blk.{index}." for index in range(layers, source.keys["block_count"]))
        self._infos = [
            info
            for info in source.tensors.values()
            if not _NOT_WEIGHTS.fullmatch(info.name) and not info.name.startswith(draft_head)
        ]
        self._dtype = self._activation_type()

    def check_types(self) -> None:
        """Refuse a type that has no kernel, and say which types can't run with the file's own values."""
        types = {info.type for info in self._infos} - FLOAT_TYPES.keys()
        unknown = ", ".join(sorted(types - blocks.BLOCK_TYPES.keys()))
        if unknown:
            raise ValueError(f"it has {unknown} tensors, which warmlm can't run; pick a file such as Q4_K_M")
        rounded = ", ".join(sorted(name for name in types if not blocks.BLOCK_TYPES[name].exact))
        if rounded and not self._options.own_kernels:
            log.warning("MLX has no exact form of %s, so those weights are rounded to a format with more bits", rounded)

    def build(self, *, placeholders: bool) -> nn.Module:
        """Return the model. With placeholders for weights, this checks every name and shape, and reads nothing."""
        config = copy.deepcopy(self._config)
        build_model, args_class = classes_for(config, self._options.kind)
        model = build_model(args_class.from_dict(config))
        vars(model).pop("sanitize", None)  # the tensors have their final names already
        if config["model_type"] == "gemma3_text" and config["tie_word_embeddings"]:
            model.sanitize({})  # this family learns that its output layer is tied only from finding no tensor for it
        expected = {name: array.shape for name, array in weights_of(model).items()}
        modules = dict(model.named_modules())
        restorer = Restorer(self._architecture, self._config)
        for info in self._infos:
            for name, tensor in restorer.restore(info.name, read_tensor(info, placeholder=placeholders)).items():
                path = self._architecture.mlx_name(name) or ""
                if path not in expected:
                    if not _OPTIONAL.fullmatch(path):
                        raise ValueError(f"it has the tensor {name[:100]!r}, which this architecture lacks in warmlm")
                    continue
                arrays = self._install(model, modules, path, _shaped(name, tensor, expected.pop(path)))
                if not placeholders:
                    mx.eval(arrays)
                    self._options.between_steps()
        if expected:
            raise ValueError(f"it lacks the tensor for {next(iter(expected))}")
        self._scale_rope(model)
        if tiles_value_heads(self._config):
            _tile_output_projections(model, self._config)
        model.eval()
        return model

    def _install(self, model: nn.Module, modules: dict[str, nn.Module], path: str, tensor: Tensor) -> list[mx.array]:
        """Put a tensor into the model, and return the arrays that hold it."""
        parent, _, name = path.rpartition(".")
        layer = modules[parent]
        if tensor.type in FLOAT_TYPES or name != "weight" or not hasattr(layer, "to_quantized"):
            # The kernels compute in float32 whatever is stored. A decay's logarithm needs its precision anywhere.
            keeps_type = self._options.own_kernels or name == "A_log"
            layer[name] = tensor.floats() if keeps_type else tensor.floats().astype(self._dtype)
            return [layer[name]]
        is_mxfp4 = tensor.type == "MXFP4"
        quantized = layer.to_quantized(
            group_size=blocks.GROUP_SIZE,
            bits=blocks.BLOCK_TYPES[tensor.type].bits,
            mode="mxfp4" if is_mxfp4 else "affine",
        )
        if self._options.own_kernels:
            arrays = {"weight": tensor.data}
            quantized.mode = "gguf_mxfp4" if is_mxfp4 else tensor.type.lower()
            quantized.gguf_columns = tensor.columns
            for unused in ("scales", "biases"):
                quantized.pop(unused, None)
        else:
            arrays = blocks.to_mlx_format(tensor.type, tensor.data, self._dtype)
        dict.update(quantized, arrays)
        modules[parent] = quantized
        model.update_modules(tree_unflatten([(parent, quantized)]))
        return list(arrays.values())

    def _activation_type(self) -> mx.Dtype:
        """Return the type that MLX computes in. float16 holds a block's own scale exactly, and a GPU is quick at it."""
        sizes: Counter[str] = Counter()
        for info in self._infos:
            sizes[info.type] += info.nbytes
        main_type = max(sizes, key=sizes.__getitem__)
        if main_type in FLOAT_TYPES:
            return FLOAT_TYPES[main_type]
        overflows = self._config["model_type"].startswith("gemma")
        return mx.float16 if mx.default_device() == mx.gpu and not overflows else mx.float32

    def _scale_rope(self, model: nn.Module) -> None:
        """A Llama 3 file has a factor for each of RoPE's frequencies, in place of the settings that gave them."""
        if "rope_freqs.weight" not in self._source.tensors or not self._architecture.interleaves_rope:
            return
        factors = mx.array(self._source.floats("rope_freqs.weight"))
        for layer in model.modules():
            plain = layer.get("rope")
            if type(plain) is nn.RoPE:
                layer.rope = Llama3RoPE(plain.dims, base=plain.base, scaling_config={"factor": 1.0})
                layer.rope._freqs = plain.base ** (mx.arange(0, plain.dims, 2) / plain.dims) * factors


def _shaped(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return the tensor in the model's shape. The file leaves out axes of length one, and groups some vectors."""
    if tensor.shape == shape:
        return tensor
    same_axes = [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
    if same_axes or shape == (math.prod(tensor.shape),):
        return Tensor.of_floats(tensor.floats().reshape(shape))
    raise ValueError(f"its tensor {name} has the shape {tensor.shape}, where its metadata calls for {shape}")


def _tile_output_projections(model: nn.Module, config: Json) -> None:
    for layer in model.layers:
        if "linear_attn" in layer:
            layer.linear_attn.out_proj = _TiledInput(layer.linear_attn.out_proj, config)


class _TiledInput(nn.Module):
    """A layer whose columns are in the file's order of value heads. A block spans heads, so its input is reordered."""

    def __init__(self, linear: nn.Module, config: Json) -> None:
        super().__init__()
        self.linear = linear
        self._heads = (config["linear_num_key_heads"], -1, config["linear_value_head_dim"])

    def __call__(self, x: mx.array) -> mx.array:
        tiled = x.reshape(*x.shape[:-1], *self._heads).swapaxes(-3, -2).reshape(x.shape)
        output: mx.array = self.linear(tiled)
        return output
