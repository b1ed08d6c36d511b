import mlx.core as mx
import pytest
from mlx import nn
from support.engines import TIERS, backend

from warmlm.kernels import hooks
from warmlm.kernels.encoders import encoder_overrides, repack_encoder

LAYERS = {
    "norm": lambda: nn.LayerNorm(37),
    "norm without bias": lambda: nn.LayerNorm(37, bias=False),
    **{kind: lambda kind=kind: nn.GELU(kind) for kind in ("none", "precise", "fast")},
    "patches": lambda: nn.Conv2d(37, 20, (2, 3), stride=(2, 3)),
    "overlapping": lambda: nn.Conv2d(37, 20, 3, stride=2),
}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", LAYERS)
def test_an_encoders_layer_gives_what_mlxs_does(tier, name):
    mx.random.seed(0)
    layer, x = LAYERS[name](), 3 * mx.random.normal((2, 5, 7, 37)) + 1
    layer.apply(lambda weight: mx.random.normal(weight.shape) / 4)
    with hooks.uncompiled():
        expected = layer(x)
    repack_encoder(layer, backend(tier).tier, lambda: layer(x))
    assert type(layer).__module__.startswith("warmlm") == (name != "overlapping")
    assert mx.allclose(layer(x), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("tier", TIERS)
def test_heads_of_any_size_reach_the_attention_kernel(tier):
    q, k, v = (mx.random.normal((1, 2, 9, 72)) for _ in range(3))
    ours = encoder_overrides(backend(tier).tier)[hooks.ATTENTION](q, k, v, scale=0.1)
    assert mx.allclose(ours, mx.fast.scaled_dot_product_attention(q, k, v, scale=0.1), atol=1e-5)
