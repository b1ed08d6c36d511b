"""Packed layers against MLX's own, in every weight format and on each tier that this CPU runs."""

import os

import gguf
import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.dora import DoRALinear
from support.engines import TIERS, backend, needs_kernels

from warmlm.kernels.backend import native
from warmlm.kernels.formats import GGUF_TYPES, formats
from warmlm.kernels.layers import repack

VARIANTS = [tier.variant for tier in native().variants()] if TIERS else []
GROUPS = ((32, mx.float16), (64, mx.bfloat16), (128, mx.float32))
# Each is a mode, bits, a group size, and the type of the floats.
FLOATS = [(None, 0, 0, dtype) for dtype in (mx.float32, mx.float16, mx.bfloat16)]
AFFINE = [("affine", bits, *group) for bits in (1, 2, 3, 4, 5, 6, 8) for group in GROUPS]
SMALL_FLOATS = [("mxfp4", 4, 32, mx.float32), ("nvfp4", 4, 16, mx.float32), ("mxfp8", 8, 32, mx.float32)]
FORMATS = FLOATS + AFFINE + SMALL_FLOATS
FOUR_BITS = ("affine", 4, 64, mx.bfloat16)
SOME_FORMATS = [FLOATS[2], FOUR_BITS, ("affine", 3, 32, mx.float16), SMALL_FLOATS[0]]


@pytest.fixture(params=VARIANTS)
def tier(request):
    mx.random.seed(1)
    native().set_threads(3)
    return backend(request.param).tier


def close(ours, theirs, tolerance=1e-5):
    assert ours.shape == theirs.shape
    assert np.abs(np.array(ours) - np.array(theirs)).max() <= tolerance * np.abs(np.array(theirs)).max()


def pair(tier, make, form, **options):
    """Return one layer twice: packed, and as MLX has it in f32."""
    mode, bits, group, dtype = form
    layers = []
    for _ in range(2):
        mx.random.seed(2)
        layer = make()
        layer.set_dtype(dtype)
        layers.append(layer.to_quantized(group, bits, mode, **options) if mode else layer)
    assert repack(layers[0], tier, lambda: None)
    layers[1].set_dtype(mx.float32)
    return layers


def whole_numbers(*shape):
    """Return activations that int8 and bf16 hold exactly, so that the only error left is f32's."""
    x = np.random.default_rng(0).integers(-127, 128, shape).astype(np.float32)
    x[..., ::16] = 127
    return mx.array(x)


def assert_same_bits_in_any_batch(layer, columns):
    x = mx.random.normal((40, columns))
    together = np.array(layer(x))
    native().set_threads(1)
    for size in (1, 2, 7, 13):
        assert np.array_equal(np.array(layer(x[-size:])), together[-size:])


@pytest.mark.skipif(not os.environ.get("CI"), reason="a user's machine may have no compiler")
def test_the_kernels_loaded():
    assert TIERS


@needs_kernels
def test_every_entry_of_the_table_is_tested_here():
    assert len(formats()) == len(FORMATS) + len(GGUF_TYPES)
    assert {entry.mode for entry in formats()} > GGUF_TYPES


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_linear_layer_gives_mlxs_result_with_the_same_bits_in_any_batch(tier, form):
    columns = {0: 37, 16: 64}.get(form[2], 3 * form[2])
    ours, theirs = pair(tier, lambda: nn.Linear(columns, 53), form)
    close(ours(whole_numbers(18, columns)), theirs(whole_numbers(18, columns)))
    strided = mx.random.normal((columns, 3, 2)).T
    close(ours(strided), theirs(strided), 2e-2 if form[0] else 1e-5)
    assert_same_bits_in_any_batch(ours, columns)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_an_embedding_gives_mlxs_rows(tier, form):
    ours, theirs = pair(tier, lambda: nn.Embedding(45, 256), form)
    ids = mx.array([[0, 44, 17], [9, 31, 9]])
    close(ours(ids), theirs(ids).astype(mx.float32))
    close(ours.as_linear(whole_numbers(2, 256)), theirs.as_linear(whole_numbers(2, 256)))


def spiky_inputs(count):
    """Return inputs whose few large channels move together in `count` ways, and those directions."""
    random = np.random.default_rng(0)
    directions = np.zeros((count, 256), np.float32)
    for index, direction in enumerate(directions):
        direction[index::16] = random.normal(size=16)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return mx.array(random.normal(size=(30, 256)) + 200 * random.normal(size=(30, count)) @ directions), directions


@pytest.mark.parametrize(("form", "count"), [(FOUR_BITS, 1), (AFFINE[12], 4), (AFFINE[17], 2), (FOUR_BITS, 9)], ids=str)
def test_principal_directions_make_int8_finer_with_the_same_bits_in_any_batch(tier, form, count):
    x, directions = spiky_inputs(count)
    ours, theirs = pair(tier, lambda: nn.Linear(256, 53), form)
    plain_error = mx.linalg.norm(ours(x) - theirs(x)).item()
    ours.storage.packed.set_principal(directions)
    assert mx.linalg.norm(ours(x) - theirs(x)).item() < plain_error / 5
    assert_same_bits_in_any_batch(ours, 256)
    assert np.array_equal(ours(x[-3:]), ours(x)[-3:])


def test_repacking_hands_a_layers_directions_to_the_kernels(tier):
    x, directions = spiky_inputs(1)
    layer = nn.QuantizedLinear(256, 53)
    exact = np.array(layer(x))
    layer.principal = directions.astype(np.float16)
    repack(layer, tier, lambda: None)
    close(layer(x), exact, 1e-3)


def test_an_input_with_one_huge_channel_is_rounded_as_if_there_were_no_direction(tier):
    x = mx.random.normal((2, 256)).at[:, 16].add(5000)
    ours, _ = pair(tier, lambda: nn.Linear(256, 53), FOUR_BITS)
    plain = np.array(ours(x))
    ours.storage.packed.set_principal(spiky_inputs(1)[1])
    assert np.array_equal(ours(x), plain)


def test_a_direction_of_another_width_is_refused(tier):
    ours, _ = pair(tier, lambda: nn.Linear(256, 53), FOUR_BITS)
    with pytest.raises(ValueError, match="do not fit"):
        ours.storage.packed.set_principal(np.ones((1, 192), np.float32))


def test_a_wide_bf16_layer_rounds_its_input_no_further_than_to_bf16(tier):
    ours, theirs = pair(tier, lambda: nn.Linear(75, 520), FLOATS[2])
    x = mx.random.normal((27, 75))
    seen = x.astype(mx.bfloat16).astype(mx.float32) if tier.variant == "avx512_bf16" else x
    close(ours(x), theirs(seen))
    assert_same_bits_in_any_batch(ours, 75)


def rounding_layer(tier, weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = weight
    repack(layer, tier, lambda: None, may_round=True)
    return layer


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("columns", [5, 75, 1024])
def test_a_layer_that_may_round_is_nearer_than_bf16_with_the_same_bits_in_any_batch(tier, dtype, columns):
    weight = mx.random.normal((53, columns)).astype(dtype)
    layer = rounding_layer(tier, weight)
    x = mx.random.normal((27, columns))
    exact = np.array(x) @ np.array(weight.astype(mx.float32)).T
    assert np.linalg.norm(np.array(layer(x)) - exact) < 5e-4 * np.linalg.norm(exact)
    assert_same_bits_in_any_batch(layer, columns)


def test_a_layer_that_may_round_holds_the_largest_products_and_the_smallest(tier):
    vectors = np.zeros((6, 4100), np.float32)
    vectors[0] = 1
    vectors[1] = -1e6
    vectors[2, 7] = 3
    vectors[3, -1] = -1e-6
    vectors[4, ::2] = 1
    products = np.array(rounding_layer(tier, mx.array(vectors))(mx.array(vectors)))
    np.testing.assert_allclose(products, vectors.astype(np.float64) @ vectors.T, rtol=2e-3)


def test_a_batch_too_large_for_the_cache_is_multiplied_in_parts(tier):
    layer, _ = pair(tier, lambda: nn.Linear(4096, 40), FLOATS[0])
    x = mx.random.normal((110, 4096))
    assert np.array_equal(np.array(layer(x)), np.concatenate([layer(x[:45]), layer(x[45:90]), layer(x[90:])]))


@pytest.mark.parametrize("mode", sorted(GGUF_TYPES))
def test_a_gguf_type_runs_on_the_files_own_values_in_little_more_than_its_size(tier, mode):
    kind = gguf.GGMLQuantizationType[mode.removeprefix("gguf_").upper()]
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(3).integers(0, 256, (8000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    weight = blocks[(sizes > 1e-3) & (sizes < 10)][: 64 * 2].reshape(64, -1)  # those whose scales are moderate
    values = gguf.dequantize(weight, kind)
    layer = nn.QuantizedEmbedding(1, 64)
    del layer.scales, layer.biases
    layer.weight = mx.array(weight)
    layer.mode = mode

    assert repack(layer, tier, lambda: None) <= 1.05 * weight.nbytes
    assert np.array_equal(np.array(layer(mx.arange(64))), values)
    x = whole_numbers(9, 2 * block_columns)
    close(layer.as_linear(x), np.array(x) @ values.T)
    assert_same_bits_in_any_batch(layer.as_linear, 2 * block_columns)


@pytest.mark.parametrize(("bits", "group"), [(4, 64), (5, 32), (5, 64), (6, 32), (8, 64)])
@pytest.mark.parametrize("word", [0, 0xFFFFFFFF])
def test_the_largest_products_do_not_overflow(tier, bits, group, word):
    layer = nn.QuantizedLinear(256, 16, bias=False, group_size=group, bits=bits)
    layer.weight = mx.full(layer.weight.shape, word, mx.uint32)
    layer.scales = layer.biases = mx.ones(layer.scales.shape)
    x = mx.array([[1.0] * 256, [-1.0] * 256])
    expected = np.array(layer(x))
    repack(layer, tier, lambda: None)
    close(layer(x), expected)


@pytest.mark.parametrize("form", SOME_FORMATS, ids=str)
@pytest.mark.parametrize(
    ("inputs", "choices"),
    [((2, 7, 1, 1), (2, 7, 3)), ((2, 7, 3, 1), (2, 7, 3)), ((70, 1), (70,)), ((1, 1, 1), (1, 4)), ((1, 2), (3,))],
    ids=["shared input", "an input each", "sorted", "one token", "several rows each"],
)
def test_experts_give_mlxs_result(tier, form, inputs, choices):
    ours, theirs = pair(tier, lambda: SwitchLinear(128, 37, 5), form)
    ours.bias = theirs.bias = mx.random.normal((5, 37))
    x = whole_numbers(*inputs, 128)
    chosen = mx.random.randint(0, 5, choices).astype(mx.uint32)
    close(ours(x, chosen), theirs(x, chosen))


def test_nvfp4_experts_take_their_global_scales(tier):
    ours, theirs = pair(tier, lambda: SwitchLinear(64, 21, 3, bias=False), SMALL_FLOATS[1], global_scale=True)
    x = whole_numbers(1, 1, 64)
    for expert in range(3):
        parts = (theirs.weight[expert], theirs.scales[expert])
        weight = mx.dequantize(*parts, mode="nvfp4", global_scale=theirs.global_scale[expert], dtype=mx.float32)
        close(ours(x, mx.array([expert])), x @ weight.T)


@pytest.mark.parametrize("form", SOME_FORMATS, ids=str)
@pytest.mark.parametrize("heads", [1, 3])
def test_each_head_is_multiplied_by_its_own_matrix_either_way_round(tier, form, heads):
    ours, theirs = pair(tier, lambda: MultiLinear(64, 40, 3), form)
    x = whole_numbers(2, heads, 5, 64)
    close(ours(x), theirs(x))
    back = whole_numbers(2, heads, 5, 40)
    close(ours(back, transpose=False), theirs(back, transpose=False))


def test_formats_may_be_mixed_and_each_layer_is_a_step(tier):
    model = nn.Sequential(nn.QuantizedLinear(64, 64, bits=6), nn.Linear(64, 64), nn.QuantizedLinear(64, 8, bits=3))
    x = mx.random.normal((3, 64))
    expected = np.array(model(x))
    steps = []
    repack(model, tier, lambda: None, lambda: steps.append(None))
    close(model(x), expected, 3e-2)
    assert len(steps) == 3


def test_layers_left_to_mlx_are_named_in_the_log(tier, caplog):
    class Doubled(nn.Linear):
        pass

    odd = nn.QuantizedLinear(64, 8)
    odd.bits = 7
    short = nn.QuantizedLinear(128, 8)
    short.scales = short.scales[:, :1]
    assert repack(nn.Sequential(Doubled(8, 8), Doubled(8, 8), odd, short), tier, lambda: None) == 0
    doubled, unknown, damaged = caplog.messages
    assert "layers.0 (and 1 more like it) runs on stock MLX" in doubled
    assert "no kernel for affine at 7 bits in groups of 64" in unknown
    assert "scales do not have the shape (8, 2)" in damaged


def test_a_layer_that_looks_into_its_quantised_child_still_works(tier):
    layer = DoRALinear.from_base(nn.QuantizedLinear(64, 16))
    x = mx.random.normal((2, 64))
    expected = np.array(layer(x))
    repack(layer, tier, lambda: layer(x))
    close(layer(x), expected)


def test_a_model_may_read_or_rewrite_a_layers_weight(tier, caplog):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    x = mx.ones((1, 8))
    first, second = model.layers
    expected = x @ first.weight.T @ mx.abs(second.weight).T

    def run():
        second.weight = mx.abs(second.weight)
        return second(x @ first.weight.T)

    repack(model, tier, run)
    close(run(), expected)
    assert "layers.1 runs on stock MLX" in caplog.text
