import mlx.core as mx
import pytest
from mlx import nn
from support.engines import TIERS, backend

from warmlm.kernels import hooks
from warmlm.kernels.layers import repack
from warmlm.kernels.ops import overrides_for
from warmlm.kernels.plan.nodes import in_order, read_graph

LAYERS = {
    "norm": lambda: nn.LayerNorm(37),
    "norm without bias": lambda: nn.LayerNorm(37, bias=False),
    **{kind: lambda kind=kind: nn.GELU(kind) for kind in ("none", "precise", "fast")},
}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", LAYERS)
def test_an_encoders_layer_gives_what_mlxs_does(tier, name):
    mx.random.seed(0)
    layer, x = LAYERS[name](), 3 * mx.random.normal((2, 5, 7, 37)) + 1
    layer.apply(lambda weight: mx.random.normal(weight.shape) / 4)
    with hooks.uncompiled():
        expected = layer(x)
    repack(layer, backend(tier).tier, lambda: layer(x))
    with hooks.building(mx.Device(mx.cpu), overrides_for(backend(tier).tier)):
        output = layer(x)
    assert any(node.name.endswith("Kernel") or "GELU" in node.name for node in in_order(read_graph([output])))
    assert mx.allclose(output, expected, atol=1e-4, rtol=1e-5)
