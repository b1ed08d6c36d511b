"""Each family, as transformers saves it today, gives transformers' logits."""

import json
from pathlib import Path

import mlx.core as mx
import pytest
from safetensors.numpy import save_file
from support.seeded import TOKENS, seeded_weights

from warmlm.kernels import hooks
from warmlm.models.load import load_model
from warmlm.models.locate import open_checkpoint
from warmlm.settings import Settings

LINES = (Path(__file__).parent / "data/families.jsonl").read_text().splitlines()
REFERENCES = {each["name"]: each for each in map(json.loads, LINES)}


@pytest.mark.parametrize("name", REFERENCES)
def test_logits_are_those_of_transformers(name, tmp_path):
    reference = REFERENCES[name]
    (tmp_path / "config.json").write_text(json.dumps(reference["config"]))
    save_file(seeded_weights(reference["shapes"]), tmp_path / "model.safetensors")
    model = load_model(open_checkpoint(str(tmp_path)), Settings(cache_dir=tmp_path))
    with hooks.uncompiled():
        logits = model(mx.array([TOKENS]))[0, -1, :24].tolist()
    assert logits == pytest.approx(reference["logits"], abs=2e-3)
