"""The rounded copies of 92f2fb3 and the calibrated copies of 2b642d3 stay in use."""

import hashlib
import json
import shutil
import zlib

import mlx.core as mx
import pytest
from mlx import nn
from support.hub import local_hub
from support.loaded import last_logits, loaded
from support.stored import listed, retrain

from warmlm.errors import StartupError
from warmlm.models.load import is_calibrated
from warmlm.models.store import inventory
from warmlm.models.store.removal import remove
from warmlm.models.weights import weights_of

NAME = "owner/tiny"


@pytest.fixture
def published(tiny, tmp_path, monkeypatch):
    """The files on the Hub of a model that has been pulled."""
    with local_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repos[NAME] = shutil.copytree(tiny(), tmp_path / "model")
        inventory.pull(NAME)
        yield hub.repos[NAME]


def fingerprint_of(published):
    """A download's fingerprint as both releases make it: its config, and the name of its weights' blob."""
    blob = hashlib.sha256((published / "model.safetensors").read_bytes()).hexdigest()
    return (published / "config.json").read_bytes() + blob.encode()


def write_weights(root, published, covered):
    """Write what both releases keep. Return the copy's folder, and its logits."""
    model = loaded(published)
    model.set_dtype(mx.float16)  # so that a copy that was made again would differ
    nn.quantize(model, 64, 4)
    digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode() + fingerprint_of(published)).hexdigest()
    folder = root / "quantized" / f"{digest[:32]}-q4"
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights_of(model))
    config = json.loads((published / "config.json").read_text()) | {"quantization": {"group_size": 64, "bits": 4}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, last_logits(model)


def write_manifest(folder, published, original):
    (folder / "source.fingerprint").write_bytes(fingerprint_of(published))
    manifest = {"original": original, "crc32": zlib.crc32((folder / "model.safetensors").read_bytes())}
    (folder / "warmlm.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("first", ["load", "rm", "pull"])
def test_a_rounded_copy_of_92f2fb3_is_used_and_outlives_its_original(published, tmp_path, first):
    root = tmp_path / "cache"
    folder, expected = write_weights(root, published, {})
    if first == "load":
        assert last_logits(loaded(NAME, quantize=4, cache_dir=root)) == expected
    elif first == "rm":
        remove(NAME, root)
    else:
        retrain(published)
        inventory.pull(NAME, cache_root=root)
    assert (folder / "tokenizer.json").exists()
    assert last_logits(loaded(f"{NAME}:4bit", cache_dir=root)) == expected


def test_a_copy_of_92f2fb3_whose_original_is_unknown_is_counted_and_can_be_removed(published, tmp_path):
    root = tmp_path / "cache"
    folder, _ = write_weights(root, published, {"rope_theta": 5})
    name = f"unnamed:4bit-{folder.name[:8]}"
    assert listed(root) == [NAME] and [model.name for model in inventory.disk_usage(root)] == [NAME, name]
    remove(name, root)
    assert not folder.exists()


@pytest.mark.parametrize("calibrated", [True, False])
def test_a_copy_of_2b642d3_is_used_with_or_without_its_original(published, tmp_path, calibrated):
    root = tmp_path / "cache"
    folder, expected = write_weights(root, published, {"calibrated": True} if calibrated else {})
    write_manifest(folder, published, f"hf.co/{NAME}")

    def served(name, **options):
        model = loaded(name, cache_dir=root, **options)
        return last_logits(model), is_calibrated(model)

    assert served(NAME, quantize=4) == (expected, calibrated)
    remove(NAME, root)
    assert served(NAME, quantize=4) == served(f"{NAME}:4bit") == (expected, calibrated)
    assert listed(root) == [f"{NAME}:4bit"]


def test_a_copy_of_2b642d3_is_still_checked_against_its_crc(published, tmp_path):
    root = tmp_path / "cache"
    folder, expected = write_weights(root, published, {})
    write_manifest(folder, published, NAME)
    assert last_logits(loaded(folder, cache_dir=root)) == expected
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(StartupError, match="damaged"):
        loaded(folder, cache_dir=root)
