"""The models under --models-dir, and their names."""

import random
import shutil

import pytest
from support.stored import llama_gguf

from warmlm.models.store import inventory, scan


def found(models):
    return {each.name: each.location.removeprefix(f"{models}/") for each in inventory.list_folder(models)}


def test_the_layouts_of_other_tools_are_found(folder, tmp_path):
    models = tmp_path / "models"
    for place in ("a", "a/2_Dense", "lmstudio/models/acme/b-4bit", "zenith/b-4bit", ".hidden", "unfinished"):
        shutil.copytree(folder, models / place)
    (models / "unfinished/model.safetensors").unlink()
    for place in (
        "a/model.gguf",
        "poet/model.gguf",
        "llama.cpp/acme_c-GGUF_c-Q4_K_M.gguf",
        "acme/d-GGUF/mmproj-d.gguf",
    ):
        llama_gguf(models / place)
    llama_gguf(models / "acme/d-GGUF/Q8_0/d.gguf", split_max_tensors=12)
    assert found(models) == {
        "a": "a",
        "a/model.gguf": "a/model.gguf",
        "acme/b-4bit": "lmstudio/models/acme/b-4bit",
        "acme_c-GGUF_c-Q4_K_M.gguf": "llama.cpp/acme_c-GGUF_c-Q4_K_M.gguf",
        "d-00001-of-00002.gguf": "acme/d-GGUF/Q8_0/d-00001-of-00002.gguf",
        "poet/model.gguf": "poet/model.gguf",
        "zenith/b-4bit": "zenith/b-4bit",
    }


def test_a_hugging_face_cache_gives_its_repositories_names(hub, root, tmp_path):
    hub.repos["owner/tiny-GGUF"] = llama_gguf(tmp_path / "repo/tiny-Q8_0.gguf").parent
    names = [inventory.pull(name).name for name in hub.repos]
    (tmp_path / "drive").mkdir()
    (tmp_path / "hub").rename(tmp_path / "drive/hub")
    assert list(found(tmp_path / "drive")) == names == ["owner/tiny", "owner/tiny-GGUF:Q8_0"]


def test_links_are_followed_and_loops_are_not(folder, tmp_path):
    models = llama_gguf(tmp_path / "models/inner/own.gguf").parents[1]
    links = {"linked": folder, "inner/loop": models, "up": tmp_path, "broken": tmp_path / "no", "self": models / "self"}
    for name, target in links.items():
        (models / name).symlink_to(target)
    assert found(models) == {"linked": "linked", "own.gguf": "inner/own.gguf"}


@pytest.mark.parametrize("seed", range(5))
def test_every_model_has_a_name_of_its_own_which_is_short_if_it_has_no_namesake(tmp_path, seed):
    dice = random.Random(seed)
    places = {(*dice.choices("ab", k=dice.randint(0, scan.MAX_DEPTH)), f"{dice.randrange(8)}.gguf") for _ in range(25)}
    for place in places:
        tmp_path.joinpath(*place[:-1]).mkdir(parents=True, exist_ok=True)
        tmp_path.joinpath(*place).touch()
    models = found(tmp_path)
    assert sorted(models.values()) == sorted(map("/".join, places))
    for name, place in models.items():
        namesakes = [other for other in places if other[-1] == place.split("/")[-1]]
        assert f"/{place}".endswith(f"/{name}") and (len(namesakes) > 1 or "/" not in name)
