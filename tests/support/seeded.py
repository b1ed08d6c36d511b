"""Weights that follow from their names, so that a reference can be kept without its checkpoint."""

import zlib

import numpy as np

TOKENS = [(7 * index * index + 3) % 90 + 5 for index in range(40)]


def seeded_weights(shapes):
    weights = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if "norm" in name.lower() or ".ln_" in name or name.endswith(("scale", "layer_scalar")):
            values = 1 + 0.2 * values
        else:
            values = 0.2 * values
        weights[name] = np.asarray(values, np.float32)
    return weights
