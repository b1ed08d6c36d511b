"""What belongs to which model, and what `rm` and `pull` take and leave."""

import random
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from support.loaded import change_json, last_logits, loaded
from support.stored import into_ollama, listed, llama_gguf, pack, retrain

from warmlm.errors import StartupError
from warmlm.models.store import inventory
from warmlm.models.store.removal import remove
from warmlm.models.store.resolver import open_checkpoint

NAME = "owner/tiny"
GGUFS = "owner/tiny-GGUF"


def usage(root):
    return {model.name: {item.path for item in items} for model, items in inventory.disk_usage(root).items()}


def bytes_under(*folders):
    """Count the weights and the small files, and not the notes that huggingface_hub keeps beside them."""
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    notes = {"refs", "trees", ".locks", "CACHEDIR.TAG"}
    return sum(path.stat().st_size for path in files if notes.isdisjoint(path.parts))


@pytest.fixture
def ggufs(hub, tmp_path):
    """The folder of a repository that has two GGUF models."""
    for seed, tag in enumerate(("Q4_K_M", "Q8_0")):
        llama_gguf(tmp_path / f"ggufs/tiny-{tag}.gguf", seed)
    hub.repos[GGUFS] = tmp_path / "ggufs"
    return hub.repos[GGUFS]


def test_rm_takes_what_was_derived_from_a_model_but_not_what_its_copy_uses(root):
    loaded(NAME, quantize=8, quantize_effort="none", cache_dir=root)
    plain = pack(root, open_checkpoint(NAME))
    of_a_removed_copy = pack(root, open_checkpoint(NAME), 8, calibrated=True)
    as_original = pack(root, open_checkpoint(NAME), 8)
    by_its_own_name = pack(root, open_checkpoint(f"{NAME}:8bit", cache_root=root))
    assert usage(root) == {NAME: {plain, of_a_removed_copy}, f"{NAME}:8bit": {as_original, by_its_own_name}}
    remove(NAME, root)
    assert usage(root) == {f"{NAME}:8bit": {as_original, by_its_own_name}}
    remove(f"{NAME}:8bit", root)
    assert bytes_under(root) == 0


def test_what_two_repositories_share_goes_with_the_last_of_them(hub, folder, root):
    hub.repos["mirror/tiny"] = folder
    inventory.pull("mirror/tiny")
    packed = pack(root, open_checkpoint(NAME))
    remove(NAME, root)
    assert usage(root) == {"mirror/tiny": {packed}}


def test_rm_of_a_users_own_model_takes_only_what_is_in_the_cache(folder, root):
    loaded(folder, quantize=8, quantize_effort="none", cache_dir=root)
    packed = pack(root, open_checkpoint(str(folder)))
    assert usage(root) == {str(folder): {packed}, "model:8bit": set()}
    remove(str(folder), root)
    assert usage(root) == {"model:8bit": set()} and (folder / "model.safetensors").exists()


def test_packed_weights_with_no_header_are_listed_and_go_with_any_model(root):
    headless = pack(root, open_checkpoint(NAME))
    headless.write_bytes(b"\xff" * 5000)
    assert usage(root) == {NAME: set(), "unnamed": {headless}}
    remove(NAME, root)
    assert usage(root) == {}


def test_rm_of_a_tag_leaves_other_files_and_the_blobs_that_they_share(ggufs, root):
    (ggufs / "notes.md").write_text("How it was made.")
    shutil.copy(ggufs / "tiny-Q8_0.gguf", ggufs / "backup.bin.safetensors")
    for tag in ("Q4_K_M", "Q8_0"):
        pack(root, open_checkpoint(f"{GGUFS}:{tag}"))
    theirs = [Path(hf_hub_download(GGUFS, name)) for name in ("notes.md", "backup.bin.safetensors")]
    remove(f"hf.co/{GGUFS}:q4_k_m", root)
    assert listed(root) == [f"{GGUFS}:Q8_0"]
    remove(f"{GGUFS}:Q8_0", root)
    assert usage(root) == {} and all(path.read_bytes() == (ggufs / path.name).read_bytes() for path in theirs)
    assert not scan_cache_dir().warnings


def test_files_of_one_type_and_safetensors_in_one_repository_are_listed_and_removed_apart(folder, root):
    for seed, name in enumerate(("base-Q8_0.gguf", "tuned-Q8_0.gguf")):
        llama_gguf(folder / name, seed)
    pulled = [inventory.pull(name).name for name in (NAME, f"{NAME}:Q8_0", f"{NAME}:tuned-Q8_0.gguf")]
    assert listed(root) == pulled == [NAME, f"{NAME}:Q8_0", f"{NAME}:tuned-Q8_0.gguf"]
    remove(NAME, root)
    remove(f"{NAME}:tuned-Q8_0.gguf", root)
    (left,) = inventory.list_models(root)
    assert left.location.endswith("base-Q8_0.gguf")


def test_a_pull_removes_the_revision_that_it_replaces_but_not_its_copy(folder, root, tmp_path):
    expected = last_logits(loaded(NAME, quantize=8, quantize_effort="none", cache_dir=root))
    old = open_checkpoint(NAME)
    pack(root, old)
    of_the_copy = pack(root, old, 8)
    retrain(folder)
    inventory.pull(NAME, cache_root=root)
    assert not old.path.exists() and bytes_under(tmp_path / "hub") == bytes_under(folder)
    assert usage(root) == {NAME: set(), f"{NAME}:8bit": {of_the_copy}}
    assert last_logits(loaded(f"{NAME}:8bit", cache_dir=root)) == expected


def test_a_new_revision_with_the_same_weights_keeps_what_was_derived_from_them(folder, root):
    packed = pack(root, open_checkpoint(NAME))
    (folder / "README.md").write_text("New words.")
    inventory.pull(NAME, cache_root=root)
    assert usage(root) == {NAME: {packed}} and last_logits(loaded(NAME)) == last_logits(loaded(folder))


@pytest.mark.parametrize("user", ["ref", "program"])
def test_a_revision_that_something_else_needs_stays_and_is_counted(folder, root, user):
    (folder / "model.onnx").write_text("theirs")
    old = inventory.pull(NAME)
    inventory.pull(NAME, revision="v1") if user == "ref" else hf_hub_download(NAME, "model.onnx")
    expected, nbytes = last_logits(loaded(folder)), old.nbytes
    retrain(folder)
    new = inventory.pull(NAME, cache_root=root)
    assert last_logits(loaded(old.location)) == expected and new.nbytes > 1.5 * nbytes


def test_a_pull_of_one_tag_leaves_the_other_tags(ggufs, root, tmp_path):
    for tag in ("Q4_K_M", "Q8_0"):
        inventory.pull(f"{GGUFS}:{tag}")
    for seed, tag in enumerate(("Q4_K_M", "Q8_0"), 5):
        llama_gguf(ggufs / f"tiny-{tag}.gguf", seed)
        inventory.pull(f"{GGUFS}:{tag}")
        assert len(listed(root)) == 2 and bytes_under(tmp_path / "hub") == bytes_under(ggufs)
        assert last_logits(loaded(f"{GGUFS}:{tag}")) == last_logits(loaded(ggufs / f"tiny-{tag}.gguf"))


def test_other_programs_models_are_not_listed(folder, root):
    change_json(folder / "config.json", architectures=["ResNetForImageClassification"])
    inventory.pull(NAME)
    assert usage(root) == {}


def test_ollamas_models_are_listed_and_never_removed(root, tmp_path):
    file = llama_gguf(tmp_path / "tiny.gguf")
    for place in ("registry.ollama.ai/library/tiny/latest", "registry.ollama.ai/acme/poet/3b", "hf.co/a/b-GGUF/Q8_0"):
        into_ollama(tmp_path / "ollama", place, file)
    into_ollama(tmp_path / "ollama", "registry.ollama.ai/library/giant/cloud")
    for model in inventory.list_models(root):
        assert open_checkpoint(model.location, download=False).path.read_bytes() == file.read_bytes()
        with pytest.raises(StartupError, match="ollama rm"):
            remove(model.name, root)
    assert listed(root) == ["a/b-GGUF:Q8_0", "acme/poet:3b", "tiny"]


@pytest.mark.parametrize("seed", range(3))
def test_the_list_accounts_for_every_byte_and_rm_takes_one_model(folder, ggufs, root, tmp_path, seed):
    dice = random.Random(seed)
    for step in range(16):
        action = dice.choice(["pull", "pull", "publish", "quantize", "pack", "pack", "remove"])
        before = inventory.list_models(root)
        if action == "publish":
            retrain(folder, 1.1)
            llama_gguf(dice.choice(sorted(ggufs.iterdir())), step + 2)
        elif action == "quantize":
            loaded(NAME, quantize=8, quantize_effort="none", cache_dir=root)
        elif action == "pull" or not before:
            inventory.pull(dice.choice([NAME, f"{GGUFS}:Q4_K_M", f"{GGUFS}:Q8_0"]), cache_root=root)
        elif action == "pack":
            pack(root, open_checkpoint(dice.choice(before).location), dice.choice([None, 8]))
        else:
            chosen = dice.choice(before)
            taken = bytes_under(root, tmp_path / "hub")
            assert remove(chosen.name, root) == taken - bytes_under(root, tmp_path / "hub")
            left = {model.location for model in inventory.list_models(root)}
            assert left == {model.location for model in before if model != chosen}
        costs = inventory.disk_usage(root)
        total = sum(model.nbytes + sum(item.nbytes for item in items) for model, items in costs.items())
        assert total == bytes_under(root, tmp_path / "hub")
        assert all(open_checkpoint(model.name, download=False, cache_root=root) for model in costs)
