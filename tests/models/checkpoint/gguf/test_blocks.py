import gguf
import mlx.core as mx
import numpy as np
import pytest
from support.ggufs import random_blocks

from warmlm.kernels.formats import GGUF_TYPES
from warmlm.models.checkpoint.gguf.blocks import BLOCK_TYPES, dequantize, to_mlx_format


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_keep_their_values_in_mlxs_format(name):
    blocks = random_blocks(name, (2, 3, 512))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    assert np.allclose(dequantize(name, mx.array(blocks)), expected, rtol=1e-6, atol=1e-7)

    parts = to_mlx_format(name, mx.array(blocks), mx.float32)
    mode = "mxfp4" if name == "MXFP4" else "affine"
    mapped = mx.dequantize(*parts.values(), group_size=32, bits=BLOCK_TYPES[name].bits, mode=mode).astype(mx.float32)
    error = np.linalg.norm(np.array(mapped) - expected) / np.linalg.norm(expected)
    assert error < (1e-6 if BLOCK_TYPES[name].exact else 1.5 / 2 ** BLOCK_TYPES[name].bits)


def test_every_type_has_a_kernel():
    assert {name.lower() for name in BLOCK_TYPES} == {mode.removeprefix("gguf_") for mode in GGUF_TYPES}
