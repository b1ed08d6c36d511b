"""Tensors are converted in slices, into the type that suits the device."""

import math
from functools import partial

import gguf
import mlx.core as mx
import numpy as np
import pytest
from support.engines import needs_kernels
from support.ggufs import SLIDING, converted, random_blocks, write_gguf
from support.loaded import last_logits

from warmlm.models.checkpoint.base import ReadOptions, do_nothing
from warmlm.models.checkpoint.gguf import blocks, tensors
from warmlm.models.checkpoint.gguf.checkpoint import GGUFCheckpoint
from warmlm.models.checkpoint.gguf.header import TensorInfo
from warmlm.models.checkpoint.gguf.tensors import Tensor
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.weights import weights_of


def stored(folder, type_name, shape):
    """Return a tensor in a file, and its blocks."""
    data = random_blocks(type_name, shape)
    data.tofile(folder / type_name)
    return Tensor.in_file(TensorInfo("tensor", type_name, shape, folder / type_name, 0, data.nbytes)), data


def values_of(tensor):
    return np.array(tensors.load(tensor.floats(), lambda rows: {"values": rows}, do_nothing)["values"])


def test_the_block_sizes_are_those_of_the_gguf_package():
    for name, block_type in blocks.BLOCK_TYPES.items():
        assert (block_type.values, block_type.nbytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@needs_kernels
def test_a_lazy_tensor_is_read_only_when_evaluated_and_reports_a_short_file(tmp_path):
    data = random_blocks("Q8_0", (4, 32))
    info = TensorInfo("tensor", "Q8_0", (4, 32), tmp_path / "written later", 0, data.nbytes)
    whole, short = (Tensor.in_file(info, lazily=True).read(1, 4) for _ in range(2))
    data.tofile(info.path)
    assert np.array_equal(whole, data[1:])
    data[:3].tofile(info.path)
    with pytest.raises(RuntimeError, match="cut short"):
        mx.eval(short)


@pytest.mark.parametrize("rows_a_slice", [1, 4, 100])
def test_slices_give_what_the_whole_tensor_does(tmp_path, monkeypatch, rows_a_slice):
    monkeypatch.setattr(tensors, "SLICE_VALUES", 32 * rows_a_slice)
    stack, data = stored(tmp_path, "Q8_0", (3, 5, 32))
    values = gguf.dequantize(data, gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(values_of(stack.rows(np.array([4, 0, 2]))), values[:, [4, 0, 2]])
    assert np.array_equal(values_of(stack.transposed()), values.swapaxes(1, 2))

    convert = partial(blocks.to_mlx_format, "Q8_0", dtype=mx.float16)
    whole = convert(mx.array(data))
    assert all(mx.array_equal(part, whole[name]) for name, part in tensors.load(stack, convert, do_nothing).items())

    top, bottom = (stored(tmp_path, name, (5, 32))[0] for name in ("Q4_0", "Q5_1"))
    for other in (top, bottom):
        assert np.array_equal(values_of(top.followed_by(other)), np.concatenate([values_of(top), values_of(other)]))


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K", "Q8_0"])
def test_converting_takes_the_memory_of_one_slice(tmp_path, monkeypatch, type_name):
    monkeypatch.setattr(tensors, "SLICE_VALUES", 2**14)
    tensor, _ = stored(tmp_path, type_name, (4, 256, 1024))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    arrays = tensors.load(tensor, partial(blocks.to_mlx_format, type_name, dtype=mx.float16), do_nothing)
    assert mx.get_peak_memory() - before - sum(array.nbytes for array in arrays.values()) < 16 * 2**14


def test_a_tensor_may_have_more_values_than_an_axis_can_count():
    embedding = Tensor("Q8_0", (262144, 8960), pytest.fail)  # Gemma 4 E2B's, for its layers' inputs
    arrays = tensors.outline(embedding, partial(blocks.to_mlx_format, "Q8_0", dtype=mx.bfloat16))
    assert math.prod(embedding.shape) > 2**31 and arrays["weight"].shape == (262144, 2240)


@pytest.mark.parametrize(
    ("name", "architecture", "type_name", "on_gpu", "dtype"),
    [
        ("llama", "llama", "Q8_0", True, mx.float16),
        ("gpt_oss", "gpt-oss", "Q8_0", True, mx.bfloat16),
        ("gemma3_text", "gemma3", "Q8_0", True, mx.bfloat16),
        ("gemma3_text", "gemma3", "F16", True, mx.bfloat16),
        ("gemma3_text", "gemma3", "Q8_0", False, mx.float32),
    ],
)
def test_a_gpu_computes_in_16_bits_that_the_model_does_not_overflow(
    tmp_path, name, architecture, type_name, on_gpu, dtype
):
    keys, floats = converted(name, architecture)
    matrices = {own: values for own, values in floats.items() if values.ndim > 1 and own.endswith("weight")}
    kept = {
        own: (type_name, gguf.quantize(values, gguf.GGMLQuantizationType[type_name]))
        for own, values in matrices.items()
    }
    checkpoint = GGUFCheckpoint(
        "model", write_gguf(tmp_path / "model.gguf", architecture, keys | SLIDING, floats | kept)
    )
    model = checkpoint.read_model(ReadOptions(Kind.CHAT, False, False, do_nothing, do_nothing, on_gpu))
    assert {array.dtype for array in weights_of(model).values()} - {mx.uint32} == {dtype}
    on_cpu = checkpoint.read_model(ReadOptions(Kind.CHAT, False, False, do_nothing, do_nothing))
    assert np.corrcoef(last_logits(model), last_logits(on_cpu))[0, 1] > 0.98
