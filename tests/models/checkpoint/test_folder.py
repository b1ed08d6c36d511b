"""Model folders as people really save them."""

import codecs
import hashlib
import json

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model as load_with_mlx_lm
from mlx_lm.utils import quantize_model
from safetensors.numpy import load_file, save_file
from support.loaded import change_json, last_logits, loaded

from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.checkpoint.safetensors import is_whole
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.fit import loaded_bytes
from warmlm.models.load import load_model
from warmlm.models.store.resolver import open_checkpoint
from warmlm.models.weights import weights_of
from warmlm.settings import Settings

TENSOR = "model.layers.1.mlp.down_proj.weight"


def test_files_from_a_windows_editor_give_the_same_model(folder):
    expected = last_logits(loaded(folder))
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert last_logits(loaded(folder)) == expected
    assert load_tokenizer(open_checkpoint(str(folder)), Settings()).vocabulary.encode("ab") == [256]


def test_a_model_with_its_own_code_loads_only_when_trusted(folder):
    expected = last_logits(loaded(folder))
    (folder / "own.py").write_text("from mlx_lm.models.llama import Model, ModelArgs")
    change_json(folder / "config.json", model_file="own.py", model_type="unheard_of")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        loaded(folder)
    assert last_logits(loaded(folder, trust_remote_code=True)) == expected


@pytest.mark.parametrize(
    ("mode", "more"), [("affine", {}), ("mxfp4", {}), ("nvfp4", {}), ("mxfp8", {"quantize_activations": True})]
)
def test_a_quantised_model_is_built_as_mlx_lm_builds_it(folder, mode, more):
    model, config = load_with_mlx_lm(folder)
    model, config = quantize_model(model, config, None, None, mode=mode)
    mx.eval(model.parameters())
    mx.save_safetensors(str(folder / "model.safetensors"), weights_of(model))
    change_json(folder / "config.json", quantization=config["quantization"], **more)
    ours = loaded(folder)
    theirs, _ = load_with_mlx_lm(folder)
    assert "Quantized" in repr(ours) and repr(ours) == repr(theirs)
    assert all(mx.array_equal(array, weights_of(theirs)[name]) for name, array in weights_of(ours).items())


def test_only_a_tokenizers_own_files_are_read(folder):
    before = open_checkpoint(str(folder)).tokenizer_files()
    (folder / "trainer_state.json").write_text("{")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_bytes(codecs.BOM_UTF8 + b"tools")
    added = {"additional_chat_templates/tool_use.jinja": b"tools"}
    assert open_checkpoint(str(folder)).tokenizer_files() == before | added


def test_a_half_copied_file_is_known_from_its_header(folder):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    for size in (0, 5, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        assert not is_whole(folder)
        with pytest.raises(StartupError, match=r"model\.safetensors, which is damaged or cut short"):
            open_checkpoint(str(folder))
    assert open_checkpoint(str(folder), weights=False).tokenizer_files()
    path.write_bytes(data)
    assert is_whole(folder)


def test_the_index_picks_the_shards_among_leftovers(folder):
    expected = last_logits(loaded(folder))
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors, folder / "part-1.safetensors")
    save_file({TENSOR: 0 * tensors[TENSOR]}, folder / "model.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "part-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert last_logits(loaded(folder)) == expected


def test_a_stale_index_is_passed_over(folder):
    expected = last_logits(loaded(folder))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {TENSOR: "gone.safetensors"}}))
    assert last_logits(loaded(folder)) == expected


def test_an_output_layer_is_used_when_tying_is_unstated(folder):
    expected = last_logits(loaded(folder))
    change_json(folder / "config.json", tie_word_embeddings=None)
    assert last_logits(loaded(folder)) == expected


def without_a_tensor(path):
    save_file({name: each for name, each in load_file(path).items() if name != TENSOR}, path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (without_a_tensor, TENSOR),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), r"model\.safetensors, which is damaged or cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n" * 99), "git lfs pull"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.rename(path.with_name("model-00001-of-00002.safetensors")), "lacks"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "safetensors"),
        (lambda path: path.with_name("config.json").write_text("{,}"), r"config\.json: Expecting"),
    ],
)
def test_what_is_wrong_with_a_folder_is_named(folder, damage, words):
    damage(folder / "model.safetensors")
    with pytest.raises(StartupError, match=words):
        loaded(folder)


def test_the_digest_is_the_one_that_the_first_release_named_its_files_by(tmp_path):
    (tmp_path / "blobs").mkdir()
    save_file({}, tmp_path / "blobs/abc")
    (tmp_path / "model.safetensors").symlink_to(tmp_path / "blobs/abc")
    (tmp_path / "config.json").write_text('{"a": 1}')
    expected = hashlib.sha256(b'{"b": 2}{"a": 1}abc').hexdigest()
    assert files_digest([open_checkpoint(str(tmp_path))], {"b": 2}) == expected


@pytest.mark.parametrize("bits", [None, 3, 8])
def test_the_size_is_known_and_checked_before_a_weight_is_read(tiny, tmp_path, bits):
    checkpoint = open_checkpoint(str(tiny(dtype="bfloat16")))
    sizes = []
    steps = []
    model = load_model(
        checkpoint,
        Settings(quantize=bits, quantize_effort="none", cache_dir=tmp_path),
        check_size=lambda nbytes, _: sizes.append((nbytes, len(steps))),
        between_steps=lambda: steps.append(None),
    )
    nbytes = sum(array.nbytes for array in weights_of(model).values())
    assert sizes == [(nbytes, 0)]
    assert loaded_bytes(checkpoint, bits) == pytest.approx(nbytes, rel=0.02)
    assert not bits or len(steps) >= len(weights_of(model))
