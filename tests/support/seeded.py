"""Weights that follow from their names, so that a reference can be kept without its checkpoint."""

import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

REFERENCES = Path(__file__).parents[1] / "models/data/families.jsonl"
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


def write_reference(folder, name):
    """Write one family's checkpoint as transformers saved it."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(references()[name]["config"]))
    save_file(seeded_weights(references()[name]["shapes"]), folder / "model.safetensors")
    return folder


@cache
def references():
    return {each["name"]: each for each in map(json.loads, REFERENCES.read_text().splitlines())}
