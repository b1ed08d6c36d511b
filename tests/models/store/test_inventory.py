"""Downloads, quantised copies and folders of models."""

import json
import shutil

import mlx.core as mx
import pytest
from mlx import nn
from support.formats import fp8, requantized
from support.loaded import change_json, last_logits, loaded
from support.tiny import CHATML

from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.store import copies
from warmlm.models.store import inventory as library
from warmlm.models.store.resolver import open_checkpoint, open_model
from warmlm.models.weights import weights_of
from warmlm.settings import Settings

NAME = "owner/tiny"


@pytest.fixture
def root(hub, folder, tmp_path):
    """The cache folder, with a Hub that has one model."""
    hub.repos[NAME] = folder
    return tmp_path / "cache"


def names(root):
    return [entry.name for entry in library.list_models(root)]


def test_an_interrupted_pull_resumes(hub, folder, root):
    def interrupt(done, total):
        if done > total // 2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        library.pull(NAME, progress=interrupt)
    assert names(root) == []
    reports = []
    entry = library.pull(NAME, progress=lambda *report: reports.append(report))
    size = (folder / "model.safetensors").stat().st_size
    first, second = [start for name, start in hub.fetched if name == "model.safetensors"]
    assert first == 0 < second < reports[0][0] and reports == sorted(reports) and reports[-1] == (size, size)
    assert library.list_models(root) == [entry]
    assert last_logits(loaded(entry.location)) == last_logits(loaded(folder))


def test_a_mirror_that_describes_a_commit_which_it_lacks_still_serves_the_branch(hub, folder, root):
    hub.described_commit = "f" * 40
    entry = library.pull(NAME)
    assert last_logits(loaded(entry.location)) == last_logits(loaded(folder))
    hub.repos.clear()
    assert str(open_checkpoint(NAME).path) == entry.location


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(hub, root):
    limit = int((128 * 2**20 + 300_000) * 16 / 15)  # leaves 300 kB, and the weights have 460
    with pytest.raises(StartupError, match="use --quantize 4"):
        open_model(Settings(model=NAME, memory_limit=limit))
    assert [name for name, _ in hub.fetched] == ["config.json"]
    assert open_model(Settings(model=NAME, memory_limit=limit, quantize=4, cache_dir=root)).weight_bytes


def test_an_fp8_download_is_judged_by_its_decoded_size(hub, folder, root):
    requantized(folder, fp8(), {"quant_method": "fp8"})
    stored = (folder / "model.safetensors").stat().st_size
    with pytest.raises(StartupError, match="use --quantize 4"):
        open_model(Settings(model=NAME, memory_limit=int((128 * 2**20 + 1.2 * stored) * 16 / 15)))
    assert [name for name, _ in hub.fetched] == ["config.json"]
    assert open_model(Settings(model=NAME, memory_limit=int((128 * 2**20 + 2.2 * stored) * 16 / 15))).config.is_decoded


def test_a_download_gets_the_template_that_another_program_left_out(hub, folder, root, tmp_path):
    change_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "chat_template.jinja").write_text(CHATML)
    snapshot = open_checkpoint(NAME).path
    (snapshot / "chat_template.jinja").unlink()
    shutil.rmtree(snapshot.parents[1] / "trees")
    assert load_tokenizer(open_checkpoint(NAME), Settings()).template.source == CHATML


@pytest.mark.parametrize("bits", [3, 5, 6])
def test_a_quantised_copy_serves_alone(hub, root, bits):
    settings = Settings(model=NAME, quantize=bits, cache_dir=root)
    expected = last_logits(loaded(NAME, quantize=bits, cache_dir=root))
    digest = files_digest([open_model(settings)])
    original, copy = library.list_models(root)
    assert (copy.name, copy.source) == (f"{NAME}:{bits}bit", "quantized") and copy.nbytes < original.nbytes / 2

    assert library.remove(NAME, root) == original.nbytes
    hub.repos.clear()
    assert names(root) == [copy.name]
    for name, quantize in ((copy.name, None), (copy.location, None), (NAME, bits)):
        assert last_logits(loaded(name, quantize=quantize, cache_dir=root)) == expected
    assert load_tokenizer(open_model(settings), settings).template.source == CHATML
    assert files_digest([open_model(settings)]) == digest  # so its conversations are still warm

    assert library.remove(copy.name, root) == copy.nbytes
    with pytest.raises(StartupError, match="no download or quantised copy"):
        library.remove(copy.name, root)


def test_a_copy_that_the_first_release_kept_is_used_and_outlives_its_original(root):
    checkpoint = open_checkpoint(NAME)
    model = loaded(NAME)
    model.set_dtype(mx.float16)  # so that a copy that was made again would differ
    nn.quantize(model, 64, 4)
    old = root / "quantized" / f"{files_digest([checkpoint])[:32]}-q4"
    old.mkdir(parents=True)
    mx.save_safetensors(str(old / "model.safetensors"), weights_of(model))
    config = checkpoint.config.stated | {"quantization": {"group_size": 64, "bits": 4}}
    (old / "config.json").write_text(json.dumps(config))
    pristine = shutil.copytree(root, root.with_name("other"))

    assert last_logits(loaded(NAME, quantize=4, cache_dir=pristine)) == last_logits(model)
    library.remove(NAME, root)
    assert last_logits(loaded(f"{NAME}:4bit", cache_dir=root)) == last_logits(model)


def test_a_flipped_bit_in_a_copy_is_never_served(folder, root, caplog):
    def flip():
        (kept,) = copies.list_copies(root)
        data = bytearray((kept / copies.WEIGHTS).read_bytes())
        data[-1000] ^= 1
        (kept / copies.WEIGHTS).write_bytes(data)

    expected = last_logits(loaded(folder, quantize=8, cache_dir=root))
    flip()
    assert last_logits(loaded(folder, quantize=8, cache_dir=root)) == expected and "damaged" in caplog.text
    flip()
    with pytest.raises(StartupError, match="damaged"):
        loaded("model:8bit", cache_dir=root)


def test_only_a_dead_writers_unfinished_copy_is_removed(folder, root):
    abandoned = root / "quantized" / f"{'a' * 32}-q4.killed"
    abandoned.mkdir(parents=True)
    living = root / "quantized" / f"{'b' * 32}-q4"
    copies.write_copy(living, 1, lambda unfinished: loaded(folder, cache_dir=root))
    assert list(abandoned.parent.iterdir()) == [living]


def test_a_folder_of_models_is_listed_by_name(folder, tmp_path):
    models = tmp_path / "models"
    for place in ("a", "owner/b", ".hidden", "unfinished"):
        shutil.copytree(folder, models / place)
    (models / "unfinished/model.safetensors").unlink()
    (models / "notes.txt").touch()
    found = [(entry.name, entry.location) for entry in library.list_folder(models)]
    assert found == [("a", str(models / "a")), ("b", str(models / "owner/b"))]


def test_other_programs_models_are_not_listed(folder, root):
    change_json(folder / "config.json", architectures=["ResNetForImageClassification"])
    library.pull(NAME)
    assert names(root) == []
