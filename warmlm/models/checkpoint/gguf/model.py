"""Builds an mlx-lm model around a GGUF file's tensors."""

import copy
import logging
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_unflatten
from mlx_lm.models.rope_utils import Llama3RoPE
from mlx_lm.models.switch_layers import SwitchLinear

from warmlm.json_types import JsonObject
from warmlm.kernels.experts.stored import StoredExperts
from warmlm.kernels.experts.streaming import mark_stored
from warmlm.models.checkpoint.base import ReadOptions
from warmlm.models.checkpoint.gguf import blocks, tensors
from warmlm.models.checkpoint.gguf.architectures import Architecture
from warmlm.models.checkpoint.gguf.encoders import DENSE_PREFIX
from warmlm.models.checkpoint.gguf.metadata import Source
from warmlm.models.checkpoint.gguf.restore import Restorer, tiles_value_heads
from warmlm.models.checkpoint.gguf.tensors import FLOAT_TYPES, Arrays, Tensor
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.families.table import classes_for
from warmlm.models.weights import bytes_of, weights_of
from warmlm.upstream import set_rope_periods

log = logging.getLogger("warmlm")

_ROPE_FACTORS = re.compile(r"rope_f\w+\.weight")  # they are part of the configuration
# A file may store these though the model has no use for them: the head of an embedder, and unused shared KV.
_OPTIONAL = re.compile(r"lm_head\.weight|.+\.self_attn\.(k_proj|v_proj|k_norm)\.weight")
_OVERFLOW_FLOAT16 = ("gemma", "gpt_oss")  # the model types that start so have activations above 65,504

# Takes a tensor and a function that converts rows of it, and gives the whole arrays.
_Read = Callable[[Tensor, Callable[[mx.array], Arrays]], Arrays]


class Builder:
    """Builds one file's model. It raises `ValueError` if the tensors do not fit the configuration."""

    def __init__(self, architecture: Architecture, source: Source, config: JsonObject, options: ReadOptions) -> None:
        self._architecture = architecture
        self._source = source
        self._config = config
        self._options = options
        layers = config["num_hidden_layers"]
        # A draft head follows the layers, and an embedder's dense layers are applied after pooling.
        apart = tuple(f"blk.{index}." for index in range(layers, source.keys["block_count"]))
        apart += (DENSE_PREFIX,) if options.kind is Kind.EMBEDDER else ()
        self._infos = [
            info
            for info in source.tensors.values()
            if not _ROPE_FACTORS.fullmatch(info.name) and not info.name.startswith(apart)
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

    def read(self) -> nn.Module:
        """Return the model, once `check_size` has accepted it. For our kernels its weights are lazy."""
        self.check_types()
        options = self._options
        unread = tensors.defer if options.own_kernels else tensors.outline
        model = self._build(unread, unread)
        on_disk = options.left_on_disk(model)
        options.check_size(bytes_of(model) - on_disk, self._config.get("quantization", {}).get("bits"))
        if options.own_kernels:
            return model
        load = partial(tensors.load, between_steps=options.between_steps)
        return self._build(load, unread if on_disk else load)

    def build(self, *, placeholders: bool) -> nn.Module:
        read = tensors.outline if placeholders else partial(tensors.load, between_steps=self._options.between_steps)
        if self._options.own_kernels:
            read = tensors.defer
        return self._build(read, read)

    def _build(self, read_dense: _Read, read_experts: _Read) -> nn.Module:
        """Check every name and shape, and return the model with the arrays that these functions give."""
        config = copy.deepcopy(self._config)
        build_model, args_class = classes_for(config, self._options.kind)
        model = build_model(args_class.from_dict(config))
        vars(model).pop("sanitize", None)  # the tensors have their final names already
        if config["model_type"] == "gemma3_text" and config["tie_word_embeddings"] and "lm_head" in model:
            model.sanitize({})  # this family learns that its output layer is tied only from finding no tensor for it
        expected = {name: array.shape for name, array in weights_of(model).items()}
        modules = dict(model.named_modules())
        stored = {info.name: Tensor.in_file(info, lazily=self._options.own_kernels) for info in self._infos}
        for name, tensor in Restorer(self._architecture, self._config).restore(stored).items():
            path = self._architecture.mlx_name(name) or ""
            if path not in expected:
                if not _OPTIONAL.fullmatch(path):
                    raise ValueError(f"it has the tensor {name[:100]!r}, which this architecture lacks in warmlm")
                continue
            shape = expected.pop(path)
            _check_shape(name, tensor, shape)
            parent, _, own_name = path.rpartition(".")
            layer = modules[parent]
            holds_experts = own_name == "weight" and isinstance(layer, SwitchLinear)
            read = read_experts if holds_experts else read_dense
            keeps_blocks = own_name == "weight" and hasattr(layer, "to_quantized") and tensor.shape == shape
            if keeps_blocks and tensor.type not in FLOAT_TYPES:
                modules[parent] = self._quantized(layer, tensor, read)
                model.update_modules(tree_unflatten([(parent, modules[parent])]))
            else:
                layer[own_name] = self._floats(own_name, tensor, read).reshape(shape)
            if holds_experts and keeps_blocks:
                mark_stored(modules[parent], partial(self._stored, tensor))
        if expected:
            raise ValueError(f"it lacks the tensor for {next(iter(expected))}")
        self._scale_rope(model)
        if tiles_value_heads(self._config):
            _tile_output_projections(model, self._config)
        model.eval()
        return model

    def _stored(self, tensor: Tensor) -> StoredExperts | None:
        if not tensor.extent:
            return None
        return StoredExperts(
            {"weight": tensor.extent.unstacked()}, lambda parts: self._converted(tensor, parts["weight"])
        )

    def _converted(self, tensor: Tensor, rows: mx.array) -> Arrays:
        """Return the arrays that a layer has for these rows of its weight."""
        if self._options.own_kernels:
            return {"weight": rows}
        if tensor.type in FLOAT_TYPES:
            return {"weight": rows.astype(self._dtype)}
        return blocks.to_mlx_format(tensor.type, rows, self._dtype)

    def _floats(self, name: str, tensor: Tensor, read: _Read) -> mx.array:
        # The kernels compute in float32 whatever is stored. A decay's logarithm needs its precision anywhere.
        keeps_type = self._options.own_kernels or name == "A_log"
        return read(tensor.floats(), lambda rows: {name: rows if keeps_type else rows.astype(self._dtype)})[name]

    def _quantized(self, layer: nn.Module, tensor: Tensor, read: _Read) -> nn.Module:
        """Return the quantised layer that takes a layer's place."""
        is_mxfp4 = tensor.type == "MXFP4"
        quantized = layer.to_quantized(
            group_size=blocks.GROUP_SIZE,
            bits=blocks.BLOCK_TYPES[tensor.type].bits,
            mode="mxfp4" if is_mxfp4 else "affine",
        )
        if self._options.own_kernels:
            quantized.mode = "gguf_mxfp4" if is_mxfp4 else tensor.type.lower()
            quantized.gguf_columns = tensor.shape[-1]
            for unused in ("scales", "biases"):
                quantized.pop(unused, None)
        dict.update(quantized, read(tensor, partial(self._converted, tensor)))
        return quantized

    def _activation_type(self) -> mx.Dtype:
        """Return the type that MLX computes in, which a quantised layer's scales must have too.

        A GPU gets float16, which holds a block's own scale exactly, unless the model would overflow it.
        """
        sizes: Counter[str] = Counter()
        for info in self._infos:
            sizes[info.type] += info.nbytes
        main_type = max(sizes, key=sizes.__getitem__)
        dtype = FLOAT_TYPES.get(main_type, mx.float16 if self._options.on_gpu else mx.float32)
        overflows = dtype == mx.float16 and self._config["model_type"].startswith(_OVERFLOW_FLOAT16)
        return mx.bfloat16 if overflows else dtype

    def _scale_rope(self, model: nn.Module) -> None:
        """A Llama 3 file has a factor for each of RoPE's frequencies, in place of the settings that gave them."""
        if "rope_freqs.weight" not in self._source.tensors or not self._architecture.interleaves_rope:
            return
        factors = mx.array(self._source.floats("rope_freqs.weight"))
        for layer in model.modules():
            plain = layer.get("rope")
            if type(plain) is nn.RoPE:
                layer.rope = Llama3RoPE(plain.dims, base=plain.base, scaling_config={"factor": 1.0})
                set_rope_periods(layer.rope, plain.base ** (mx.arange(0, plain.dims, 2) / plain.dims) * factors)


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """The file leaves out axes of length one, and groups some vectors."""
    same_axes = [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
    if not same_axes and shape != (math.prod(tensor.shape),):
        raise ValueError(f"its tensor {name} has the shape {tensor.shape}, where its metadata calls for {shape}")


def _tile_output_projections(model: nn.Module, config: JsonObject) -> None:
    for layer in model.layers:
        if "linear_attn" in layer:
            layer.linear_attn.out_proj = _TiledInput(layer.linear_attn.out_proj, config)


class _TiledInput(nn.Module):
    """A layer whose columns are in the file's order of value heads. A block spans heads, so its input is reordered."""

    def __init__(self, linear: nn.Module, config: JsonObject) -> None:
        super().__init__()
        self.linear = linear
        self._heads = (config["linear_num_key_heads"], -1, config["linear_value_head_dim"])

    def __call__(self, x: mx.array) -> mx.array:
        tiled = x.reshape(*x.shape[:-1], *self._heads).swapaxes(-3, -2).reshape(x.shape)
        output: mx.array = self.linear(tiled)
        return output
