"""Each kernel against MLX's own op, over odd shapes, in each tier that this CPU runs."""

import mlx.core as mx
import pytest
from mlx import nn
from support.engines import TIERS, backend

from warmlm.kernels import hooks
from warmlm.kernels.backend import native
from warmlm.kernels.ops import overrides_for


@pytest.fixture(params=TIERS)
def tier(request):
    mx.random.seed(1)
    native().set_threads(3)
    return backend(request.param).tier


def close(ours, theirs, tolerance=1e-5):
    assert ours.shape == theirs.shape
    assert mx.max(mx.abs(ours - theirs)).item() <= tolerance * max(1, mx.max(mx.abs(theirs)).item())


@pytest.mark.parametrize("size", [6, 16, 64, 72, 256])
@pytest.mark.parametrize(
    ("heads", "shared", "queries", "keys"), [(4, 4, 1, 1), (9, 3, 1, 131), (8, 1, 5, 70), (2, 2, 67, 67)]
)
@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "additive"])
def test_attention(tier, size, heads, shared, queries, keys, mask):
    dtype = {16: mx.float32, 72: mx.bfloat16}.get(size, mx.float16)
    q = mx.random.normal((2, queries, heads, size)).swapaxes(1, 2)
    k, v = (mx.random.normal((2, shared, keys + 9, each)).astype(dtype)[:, :, :keys] for each in (size, 90))
    allowed = (mx.random.uniform(shape=(queries, keys)) > 0.5) | (mx.arange(keys) == keys // 2)
    masks = {"none": None, "causal": "causal", "boolean": allowed, "additive": mx.random.normal((2, heads, 1, keys))}
    options = {"scale": size**-0.5, "mask": masks[mask], "sinks": mx.random.normal((heads,)) if heads == 8 else None}
    theirs = mx.fast.scaled_dot_product_attention(q, k.astype(mx.float32), v.astype(mx.float32), **options)
    close(overrides_for(tier)[hooks.ATTENTION](q, k, v, **options), theirs)


@pytest.mark.parametrize(("size", "queries", "keys"), [(8, 16, 16), (64, 101, 133), (72, 49, 60), (576, 20, 70)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_variants_of_a_tier_attend_with_the_same_bits(tier, size, queries, keys, causal):
    q = mx.random.normal((1, 4, queries, size))
    k, v = mx.random.normal((2, 1, 2, keys, size)).astype(mx.float16)
    arguments = (q, k, v, size**-0.5, causal, None, mx.random.normal((4,)), False)
    ours = tier.attend(*arguments)
    close(ours.swapaxes(1, 2), stock_attention(q, k, v, size**-0.5, "causal" if causal else None, arguments[6]))
    for variant in native().variants():
        assert variant.name != tier.name or mx.array_equal(variant.attend(*arguments), ours)


def stock_attention(q, k, v, scale, mask, sinks):
    k, v = (each.astype(mx.float32) for each in (k, v))
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)


@pytest.mark.parametrize(("size", "keys"), [(64, 256), (72, 301), (6, 400)])
def test_attention_in_16_bits_is_close(tier, size, keys):
    q, k, v = (mx.random.normal((1, length, 2, size)).swapaxes(1, 2) for length in (20, keys, keys))
    ours = overrides_for(tier, may_round=True)[hooks.ATTENTION](q, k, v, scale=size**-0.5)
    close(ours, mx.fast.scaled_dot_product_attention(q, k, v, scale=size**-0.5), 5e-3)


@pytest.mark.parametrize(("size", "keys"), [(64, 1024), (73, 301), (1, 256), (300, 257)])
def test_rounded_attention_holds_large_scores_and_gives_a_query_the_same_bits_alone(tier, size, keys):
    q, k, v = (mx.random.normal((1, length, 2, size)).swapaxes(1, 2) for length in (37, keys, keys))
    attend = overrides_for(tier, may_round=True)[hooks.ATTENTION]
    ours = attend(q, k, v, scale=2.0)
    close(ours, mx.fast.scaled_dot_product_attention(q, k, v, scale=2.0), 2e-2)
    assert mx.array_equal(attend(q[:, :, -1:], k, v, scale=2.0), ours[:, :, -1:])


@pytest.mark.parametrize("size", [1, 7, 64, 577])
def test_norms_and_activations(tier, size):
    ours, x, other = overrides_for(tier), 30 * mx.random.normal((3, 5, size)), mx.random.normal((3, 5, size))
    for weight in (None, other[0, 0]):
        close(ours["rms_norm"](x.swapaxes(0, 1), weight, 1e-5), mx.fast.rms_norm(x.swapaxes(0, 1), weight, 1e-5))
        for bias in (None, other[1, 1]):
            close(ours["layer_norm"](x, weight, bias, 1e-5), mx.fast.layer_norm(x, weight, bias, 1e-5))
    with hooks.uncompiled():
        close(ours["swiglu"](x, other), nn.silu(x) * other)
        for name in ("silu", "gelu", "gelu_approx", "gelu_fast_approx"):
            close(ours[name](x), getattr(nn, name)(x))


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize(("size", "dims"), [(64, 64), (80, 20), (6, 6)])
@pytest.mark.parametrize("offset", [0, 100_000, [3, 700]])
def test_rope(tier, traditional, size, dims, offset):
    x = mx.random.normal((2, 3, 5, size))
    options = {
        "traditional": traditional,
        "scale": 0.5,
        "offset": mx.array(offset) if isinstance(offset, list) else offset,
    }
    rope = overrides_for(tier)["rope"]
    # Powers of two give both sides the same angles, however far they turn.
    exact = {"base": None, "freqs": mx.array([2.0 ** (index % 9) for index in range(dims // 2)])}
    close(rope(x, dims, **options, **exact), mx.fast.rope(x, dims, **options, **exact))
    if offset != 100_000:
        close(rope(x, dims, **options, base=1e4), mx.fast.rope(x, dims, **options, base=1e4), 1e-4)


def test_what_a_kernel_lacks_falls_through_to_mlx(tier):
    x = mx.random.normal((1, 2, 3, 10)).astype(mx.float16)
    expected = mx.fast.scaled_dot_product_attention(x, x, x, scale=1)
    with hooks.overriding(overrides_for(tier)):
        assert mx.array_equal(mx.fast.scaled_dot_product_attention(x, x, x, scale=1), expected)
        assert mx.fast.rms_norm(x, None, 1e-5).dtype == mx.float16
