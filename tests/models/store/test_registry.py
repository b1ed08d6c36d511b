"""Pulls from a stand-in for Ollama's registry."""

import random

import pytest
from huggingface_hub import constants
from support.loaded import last_logits, loaded
from support.registry import digest_of
from support.stored import into_ollama, listed, llama_gguf, pack

from warmlm.errors import StartupError
from warmlm.models.store import download, inventory
from warmlm.models.store.hub import files_in
from warmlm.models.store.removal import remove
from warmlm.models.store.resolver import open_checkpoint

TINY = "library/tiny:latest"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return [llama_gguf(folder / f"{seed}.gguf", seed).read_bytes() for seed in range(3)]


def blobs(root):
    return {path.name.replace("-", ":") for path in root.glob("registry/blobs/*")}


def interrupt(name, root):
    def stop(done, total):
        if done > total // 2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        inventory.pull(name, cache_root=root, progress=stop)


def test_a_bare_name_is_pulled_with_its_modelfile_and_then_needs_no_network(
    registry, root, weights, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    unused = {"license": b"MIT", "projector": b"pictures"}
    registry.publish(TINY, model=weights[0], system=b"Be brief.", params=b'{"top_k": 7}', **unused)
    checkpoint = open_checkpoint("tiny", cache_root=root)
    assert (checkpoint.name, checkpoint.modelfile.system, checkpoint.config.sampling["top_k"]) == (
        "tiny",
        "Be brief.",
        7,
    )
    assert not set(map(digest_of, unused.values())) & dict(registry.fetched).keys()
    assert "hf_secret" not in repr(registry.headers)
    registry.headers.clear()
    assert last_logits(loaded("tiny:latest", cache_dir=root)) == last_logits(loaded(llama_gguf(tmp_path / "own.gguf")))
    assert (registry.headers, listed(root)) == ([], ["tiny"])


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Tiny:latest", "tiny"),
        ("https://ollama.com/library/tiny", "tiny"),
        ("registry.ollama.ai/library/tiny:8b-q4_K_M", "tiny:8b-q4_K_M"),
        ("https://ollama.com/acme/poet", "acme/poet"),
        ("acme/poet:3b", "acme/poet:3b"),
    ],
)
def test_each_form_of_a_name_is_pulled_opened_updated_and_removed(registry, root, weights, warmlm, typed, name):
    places = (TINY, "library/tiny:8b-q4_K_M", "acme/poet:latest", "acme/poet:3b")
    for version, spelling in enumerate((typed, name)):
        for place in places:
            registry.publish(place, model=weights[version])
        assert warmlm("pull", spelling).startswith(f"pulled {name} (")
        for each in (typed, name, inventory.list_models(root)[0].location):
            assert open_checkpoint(each, cache_root=root, download=False).path.read_bytes() == weights[version]
    assert warmlm("rm", typed).startswith(f"removed {name} (")
    assert not blobs(root)


@pytest.mark.parametrize("name", ["acme/poet", "acme/poet:Q8_0", "hf.co/acme/poet:3b"])
def test_a_strangers_model_never_stands_in_for_a_private_repository(registry, root, name):
    with pytest.raises(StartupError, match="hf auth login"):
        inventory.pull(name, cache_root=root)
    assert not registry.headers


def test_a_hub_id_and_a_name_of_ollamas_that_are_the_same_stay_apart(registry, root, weights, warmlm):
    registry.publish("owner/tiny:latest", model=weights[0])
    warmlm("pull", "ollama.com/owner/tiny")
    assert open_checkpoint("hf.co/owner/tiny", cache_root=root).format == "safetensors"
    assert [open_checkpoint(name, cache_root=root).format for name in listed(root)] == ["gguf", "safetensors"]
    warmlm("rm", "owner/tiny")
    assert [model.source for model in inventory.list_models(root)] == ["registry"]


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_an_interrupted_pull_is_listed_and_goes_on(registry, root, weights, ignores_ranges, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 1000)  # the Hub's limit is not the registry's
    registry.publish(TINY, model=weights[0])
    interrupt("tiny", root)
    assert [(model.name, model.source) for model in inventory.disk_usage(root)] == [("tiny", "unfinished")]
    registry.ignores_ranges = ignores_ranges
    reports = []
    inventory.pull("tiny", cache_root=root, progress=lambda *report: reports.append(report))
    assert bool(dict(registry.fetched)[digest_of(weights[0])]) != ignores_ranges
    assert all(done <= total for done, total in reports) and listed(root) == ["tiny"]


def test_an_update_replaces_a_version_only_once_it_is_whole(registry, root, weights):
    registry.publish(TINY, model=weights[0])
    old = open_checkpoint("tiny", cache_root=root)
    packed = pack(root, old)
    registry.publish(TINY, model=weights[1])
    interrupt("tiny", root)
    assert not old.stamp.changed()
    inventory.pull("tiny", cache_root=root)
    assert old.stamp.changed() and not old.path.exists() and not packed.exists()
    registry.fetched.clear()
    inventory.pull("tiny", cache_root=root)
    assert not registry.fetched


def test_what_ollama_has_is_not_downloaded_again_and_is_never_changed(registry, root, weights, tmp_path):
    del registry.publish(TINY, model=weights[0])["config"]
    into_ollama(tmp_path / "ollama", "registry.ollama.ai/library/tiny/latest", llama_gguf(tmp_path / "own.gguf"))
    assert (inventory.pull("tiny", cache_root=root).source, registry.fetched) == ("ollama", [])
    registry.publish(TINY, model=weights[1])
    assert inventory.pull("tiny", cache_root=root).source == "registry"
    assert open_checkpoint("tiny", cache_root=root).path.read_bytes() == weights[1]
    remove("tiny", root)
    assert open_checkpoint("tiny", cache_root=root).path.read_bytes() == weights[0]


@pytest.mark.parametrize(("damage", "message"), [(b"!", "arrived damaged"), (b"!" * 9, "longer than its stated")])
def test_a_damaged_blob_is_never_served(registry, root, weights, damage, message):
    registry.publish(TINY, model=weights[0])
    registry.blobs[digest_of(weights[0])] = weights[0][:-1] + damage
    with pytest.raises(StartupError, match=message):
        inventory.pull("tiny", cache_root=root)
    assert not listed(root)
    registry.publish(TINY, model=weights[0])
    assert open_checkpoint("tiny", cache_root=root).path.read_bytes() == weights[0]


def test_what_cant_run_or_fit_is_refused_and_leaves_nothing(registry, root, weights, tmp_path):
    registry.publish("library/odd:latest", model=llama_gguf(tmp_path / "odd.gguf", architecture="odd").read_bytes())
    registry.publish("library/mlx:latest", tensor=b"1")
    registry.publish("library/tuned:latest", model=weights[0], adapter=b"1")
    registry.publish("library/miro:latest", model=weights[0], params=b'{"mirostat": 2}')
    registry.publish(TINY, model=weights[0])
    registry.publish("library/climbs:latest", model=weights[0])["layers"][0]["digest"] = "sha256:../../x"
    registry.publish("library/sizeless:latest", model=weights[0])["layers"][0]["size"] = "1"
    registry.manifests |= {"library/page/manifests/latest": b"<html>", "library/long/manifests/latest": b" " * 2**23}
    reasons = {
        **{"odd": "architecture is 'odd'", "mlx": "no GGUF weights", "tuned": "adapter", "miro": "mirostat"},
        **{"tiny": "memory limit", "climbs": "valid digest", "sizeless": "valid digest", "page": "not a manifest"},
        **{"long": "has over", "big:120b-cloud": "Ollama's cloud", "big:cloud": "Ollama's cloud"},
        **{"absent": "not a public model", "tiny:..": "check the spelling", "ollama.com/a/../b": "check the spelling"},
    }
    for name, reason in reasons.items():
        with pytest.raises(StartupError, match=reason):
            inventory.pull(name, cache_root=root, memory_limit=2**20)
    assert not files_in(root)


def test_a_busy_registry_is_asked_again(registry, root, weights, monkeypatch):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    registry.publish(TINY, model=weights[0])
    registry.failures = [503] * 3 + [429]
    with pytest.raises(StartupError, match="answered 503"):
        inventory.pull("tiny", cache_root=root)
    assert inventory.pull("tiny", cache_root=root).name == "tiny"


@pytest.mark.parametrize("seed", range(2))
def test_a_blob_stays_for_just_as_long_as_a_model_needs_it(registry, root, weights, seed):
    dice = random.Random(seed)
    stored = {}
    for _ in range(14):
        name = dice.choice("abc")
        if name in stored and dice.random() < 0.4:
            remove(name, root)
            del stored[name]
        else:
            manifest = registry.publish(
                f"library/{name}:latest", model=dice.choice(weights), system=dice.choice([b"x", b""])
            )
            inventory.pull(name, cache_root=root)
            stored[name] = {layer["digest"] for layer in (manifest["config"], *manifest["layers"])}
        assert (listed(root), blobs(root)) == (sorted(stored), set().union(*stored.values()))
