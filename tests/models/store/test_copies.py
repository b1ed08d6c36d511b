"""Quantised copies: their names, their checksums, and life after the original is removed."""

import errno
import shutil
from pathlib import Path

import pytest
from support.loaded import last_logits, loaded
from support.stored import listed, retrain
from support.tiny import CHATML

from warmlm.errors import StartupError
from warmlm.models.checkpoint.base import files_digest
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.load import is_calibrated, load_model
from warmlm.models.quantize import forward
from warmlm.models.store import copies, inventory
from warmlm.models.store.derived import list_derived
from warmlm.models.store.removal import remove
from warmlm.models.store.resolver import open_model
from warmlm.settings import Settings

NAME = "owner/tiny"


def rounded(name, root, **options):
    return last_logits(loaded(name, quantize=8, quantize_effort="none", cache_dir=root, **options))


def flip_a_bit(root):
    (copy,) = copies.list_copies(root)
    data = bytearray((copy.folder / copies.WEIGHTS).read_bytes())
    data[-1000] ^= 1
    (copy.folder / copies.WEIGHTS).write_bytes(data)


@pytest.mark.parametrize("bits", [3, 5, 6])
def test_a_quantised_copy_serves_alone(hub, root, bits):
    settings = Settings(model=NAME, quantize=bits, cache_dir=root)
    expected = last_logits(loaded(f"hf.co/{NAME}:latest", quantize=bits, cache_dir=root))
    digest = files_digest([open_model(settings)])
    original, copy = inventory.list_models(root)
    assert (copy.name, copy.source) == (f"{NAME}:{bits}bit", "quantized") and copy.nbytes < original.nbytes / 2
    assert (copy.origin.name, copy.origin.checkpoint, copy.origin.quantize) == (NAME, digest, bits)

    assert remove(NAME, root) == original.nbytes
    hub.repos.clear()
    assert listed(root) == [copy.name]
    for name, quantize in ((copy.name, None), (copy.location, None), (NAME, bits)):
        assert last_logits(loaded(name, quantize=quantize, cache_dir=root)) == expected
    assert load_tokenizer(open_model(settings), settings).template.source == CHATML
    assert files_digest([open_model(settings)]) == digest  # so its conversations are still warm

    tokenizers = inventory.disk_usage(root)[copy]
    assert remove(copy.name, root) == copy.nbytes + sum(each.nbytes for each in tokenizers)
    assert not list_derived(root)
    with pytest.raises(StartupError, match="no download or quantised copy"):
        remove(copy.name, root)


def test_the_copy_that_stands_in_is_the_one_that_the_effort_asks_for(hub, root, monkeypatch):
    def served(effort):
        model = loaded(NAME, quantize=4, quantize_effort=effort, cache_dir=root)
        return is_calibrated(model), last_logits(model)

    monkeypatch.setattr(forward, "principal_directions", lambda inputs, _: inputs[:0, 0])  # calibration may find none
    before = {effort: served(effort) for effort in ("high", "none", None)}
    assert [calibrated for calibrated, _ in before.values()] == [True, False, True]
    remove(NAME, root)
    hub.repos.clear()
    assert {effort: served(effort) for effort in before} == before
    assert len(set(listed(root))) == 2 and f"{NAME}:4bit" in listed(root)


def test_copies_of_two_folders_of_one_name_are_told_apart(folder, root, tmp_path):
    expected = []
    for run in ("run1", "run2"):
        retrain(folder)
        expected.append(rounded(shutil.copytree(folder, tmp_path / run / "final"), root))
        shutil.rmtree(tmp_path / run)
    first, second = listed(root)
    served = [last_logits(loaded(name, cache_dir=root)) for name in (first, second)]
    assert sorted(served) == sorted(expected)
    for use in (remove, lambda name, root: loaded(name, cache_dir=root)):
        with pytest.raises(StartupError, match="copies of different models"):
            use("final:8bit", root)

    remove(first, root)
    assert listed(root) == ["final:8bit"] and last_logits(loaded(second, cache_dir=root)) == served[1]
    with pytest.raises(StartupError, match="no download or quantised copy"):
        remove(first, root)


def test_a_copy_with_a_changed_config_is_listed_and_never_has_the_short_name(folder, root):
    expected = rounded(folder, root, model_config={"rope_theta": 50.0})
    (name,) = listed(root)
    assert name.startswith("model:8bit-") and last_logits(loaded(name, cache_dir=root)) == expected
    with pytest.raises(StartupError, match="no quantised copy"):
        loaded("model:8bit", cache_dir=root)


def test_a_flipped_bit_in_a_copy_is_never_served(folder, root, caplog):
    expected = rounded(folder, root)
    flip_a_bit(root)
    assert rounded(folder, root) == expected and "damaged" in caplog.text
    flip_a_bit(root)
    with pytest.raises(StartupError, match="damaged"):
        loaded("model:8bit", cache_dir=root)
    assert listed(root) == ["model:8bit"]


def test_a_damaged_copy_stays_if_its_original_has_gone(folder, root):
    rounded(folder, root)
    flip_a_bit(root)
    settings = Settings(model=str(folder), quantize=8, cache_dir=root)
    with pytest.raises(StartupError, match="changed"):
        load_model(open_model(settings), settings, between_steps=lambda: shutil.rmtree(folder, ignore_errors=True))
    assert listed(root) == ["model:8bit"]


@pytest.mark.parametrize("name", [copies.WEIGHTS, "config.json", "warmlm.json"])
def test_a_read_error_deletes_nothing(folder, root, monkeypatch, name):
    expected = rounded(folder, root)
    (copy,) = copies.list_copies(root)
    before = (copy.folder / copies.WEIGHTS).stat()
    real_open = Path.open

    def failing_open(path, *arguments, **options):
        if path == copy.folder / name:
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_open)
        with pytest.raises(StartupError, match="can't read"):
            rounded(folder, root)
        assert len(inventory.disk_usage(root)) == 1
    assert rounded(folder, root) == expected
    assert (copy.folder / copies.WEIGHTS).stat().st_ctime_ns == before.st_ctime_ns


def test_only_a_dead_writers_unfinished_copy_is_removed(folder, root):
    abandoned = root / "quantized" / f"{'a' * 32}-q4.killed"
    abandoned.mkdir(parents=True)
    living = root / "quantized" / f"{'b' * 32}-q4"
    copies.write_copy(living, 1, lambda unfinished: loaded(folder, cache_dir=root))
    assert list(abandoned.parent.iterdir()) == [living]
