"""Packed layers against MLX's own, in each tier that this CPU runs."""

import os

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.dora import DoRALinear
from support.engines import TIERS, backend

from warmlm.kernels.backend import native
from warmlm.kernels.layers import repack

FORMATS = [
    (bits, group, dtype) for bits in (4, 8) for group, dtype in ((32, mx.float16), (64, mx.bfloat16), (128, mx.float32))
]
FORMATS += [(0, 0, dtype) for dtype in (mx.float32, mx.float16, mx.bfloat16)]


@pytest.fixture(params=TIERS)
def tier(request):
    mx.random.seed(1)
    native().set_threads(3)
    return backend(request.param).tier


def close(ours, theirs, tolerance=1e-5):
    assert ours.shape == theirs.shape
    assert mx.max(mx.abs(ours - theirs)).item() <= tolerance * max(1, mx.max(mx.abs(theirs)).item())


def pair(tier, make, bits, group, dtype):
    """One layer twice: packed, and as MLX has it in f32."""
    layers = []
    for _ in range(2):
        mx.random.seed(2)
        layer = make()
        layer.set_dtype(dtype)
        layers.append(layer.to_quantized(group, bits) if bits else layer)
    assert repack(layers[0], tier, lambda: None)
    layers[1].set_dtype(mx.float32)
    return layers


def whole_numbers(*shape):
    """Activations that int8 holds exactly, so that the only error left is f32's."""
    x = np.random.default_rng(0).integers(-127, 128, shape).astype(np.float32)
    x[..., ::32] = 127
    return mx.array(x)


@pytest.mark.skipif(not os.environ.get("CI"), reason="a user's machine may have no compiler")
def test_the_kernels_loaded():
    assert TIERS


@pytest.mark.parametrize(("bits", "group", "dtype"), FORMATS)
def test_matmul(tier, bits, group, dtype):
    columns = 3 * group or 37
    ours, theirs = pair(tier, lambda: nn.Linear(columns, 53), bits, group, dtype)
    for rows in (1, 2, 5, 9, 16, 17, 43):
        close(ours(whole_numbers(rows, columns)), theirs(whole_numbers(rows, columns)))
    x = mx.random.normal((columns, 3, 2)).T
    close(ours(x), theirs(x), 2e-2 if bits else 1e-5)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("word", [0, 0xFFFFFFFF])
def test_the_largest_products_do_not_overflow(tier, bits, word):
    weight, scales = mx.full((16, 8 * bits), word, mx.uint32), mx.ones((16, 4))
    x = mx.array([[1.0] * 256, [-1.0] * 256])
    ours = tier.pack(weight, scales, scales, bits, 64).linear(x, None)
    close(ours, mx.quantized_matmul(x, weight, scales, scales, group_size=64, bits=bits))


@pytest.mark.parametrize(("bits", "group", "dtype"), FORMATS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(tier, bits, group, dtype):
    layer, _ = pair(tier, lambda: nn.Linear(256, 200), bits, group, dtype)
    x = mx.random.normal((50, 256))
    together = np.array(layer(x))
    native().set_threads(1)
    for size in (1, 7, 20):
        apart = mx.concatenate([layer(x[start : start + size]) for start in range(0, 50, size)])
        assert np.array_equal(np.array(apart), together)


@pytest.mark.parametrize(("bits", "group", "dtype"), FORMATS)
def test_embedding(tier, bits, group, dtype):
    ours, theirs = pair(tier, lambda: nn.Embedding(45, 384), bits, group, dtype)
    ids = mx.array([[0, 44, 17], [9, 31, 9]])
    close(ours(ids), theirs(ids))
    close(ours.as_linear(whole_numbers(2, 384)), theirs.as_linear(whole_numbers(2, 384)))


@pytest.mark.parametrize(("bits", "group", "dtype"), FORMATS)
def test_experts(tier, bits, group, dtype):
    ours, theirs = pair(tier, lambda: SwitchLinear(128, 21, 5), bits, group, dtype)
    ours.bias = theirs.bias = mx.random.normal((5, 21))
    x, chosen = whole_numbers(2, 7, 1, 1, 128), mx.random.randint(0, 5, (2, 7, 3)).astype(mx.uint32)
    close(ours(x, chosen), theirs(x, chosen))


def test_other_quantisations_stay_with_mlx(tier):
    assert repack(nn.QuantizedLinear(64, 64, bits=3), tier, lambda: None) == 0


def test_a_layer_that_looks_into_its_quantised_child_still_works(tier):
    layer, x = DoRALinear.from_base(nn.QuantizedLinear(64, 16)), mx.random.normal((2, 64))
    expected = layer(x)
    mx.eval(expected)
    repack(layer, tier, lambda: layer(x))
    close(layer(x), expected)


def test_a_model_may_read_or_rewrite_a_layers_weight(tier):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False)), mx.ones((1, 8))
    first, second = model.layers
    expected = x @ first.weight.T @ mx.abs(second.weight).T

    def run():
        second.weight = mx.abs(second.weight)
        return second(x @ first.weight.T)

    repack(model, tier, run)
    close(run(), expected)
