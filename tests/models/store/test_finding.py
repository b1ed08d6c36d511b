"""Names as people type them, in the commands."""

import pytest
from support.loaded import loaded
from support.stored import listed, llama_gguf

from warmlm.config.variants import save_variant
from warmlm.errors import StartupError
from warmlm.models.store.names import canonical_name
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import ModelChoice

NAME = "acme/Poet-Instruct"


@pytest.fixture
def poet(hub, folder, warmlm):
    hub.repos[NAME] = folder
    warmlm("pull", NAME)
    hub.requests = 0


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://huggingface.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b/tree/main?library=mlx", "a/b"),
        ("https://hf.co/a/b/resolve/main/Q8/b%2B.gguf?download=true", "a/b:Q8/b+.gguf"),
        ("https://ollama.com/library/qwen3/tags", "qwen3"),
        ("https://www.ollama.com/library/qwen3:8b#readme", "qwen3:8b"),
        ("registry.ollama.ai/a/b:latest", "ollama.com/a/b"),
    ],
)
def test_a_pasted_url_is_a_name(url, name):
    assert canonical_name(url) == canonical_name(name) == name


@pytest.mark.parametrize("typed", ["Poet-Instruct", "poet-instruct:latest", NAME.upper(), f"https://hf.co/{NAME}"])
def test_a_name_with_one_meaning_works_in_every_command(hub, poet, root, warmlm, typed):
    assert (open_checkpoint(typed, cache_root=root).name, hub.requests) == (NAME, 0)
    assert warmlm("pull", typed).startswith(f"pulled {NAME} (")
    assert warmlm("rm", typed, NAME).startswith(f"removed {NAME} (")


def test_an_ambiguous_or_unknown_name_gets_the_nearest(hub, folder, poet, root, warmlm):
    for command in ("pull", "rm"):
        for typo in ("poet-instrct", "acme/Poet-Instrct"):
            assert f"Did you mean {NAME}?" in warmlm(command, typo)
    with pytest.raises(StartupError, match=f"Did you mean {NAME}"):
        open_checkpoint("poet", cache_root=root)
    hub.repos["zenith/Poet-Instruct"] = folder
    warmlm("pull", "zenith/Poet-Instruct")
    ambiguous = f"is ambiguous; say {NAME} or zenith/Poet-Instruct"
    assert all(ambiguous in warmlm(command, "poet-instruct") for command in ("pull", "rm"))
    with pytest.raises(StartupError, match=ambiguous):
        open_checkpoint("poet-instruct", cache_root=root)
    assert len(listed(root)) == 2


def test_a_loose_match_never_replaces_what_an_exact_name_means(poet, registry, root, warmlm, tmp_path):
    weights = llama_gguf(tmp_path / "model.gguf").read_bytes()
    for place in ("library/poet-instruct:latest", "library/bard:latest", "someone/bard:latest"):
        registry.publish(place, model=weights)
    assert warmlm("pull", "poet-instruct").startswith("pulled poet-instruct (")
    assert open_checkpoint("poet-instruct", cache_root=root).format == "gguf"
    warmlm("pull", "ollama.com/someone/bard")
    assert warmlm("rm", "bard").startswith("failed")
    assert open_checkpoint("bard", cache_root=root).name == "bard"


def test_a_copy_is_removed_only_by_a_name_with_its_bits(poet, root, warmlm):
    loaded("poet-instruct", quantize=4, quantize_effort="none", cache_dir=root)
    assert warmlm("rm", "poet-instruct").startswith(f"removed {NAME} (")
    assert f"Did you mean {NAME}:4bit?" in warmlm("rm", "poet-instruct")
    assert open_checkpoint("poet-instruct:4bit", cache_root=root).name == f"{NAME}:4bit"
    assert open_checkpoint(NAME, cache_root=root).name == NAME  # which is downloaded again
    assert warmlm("rm", "poet-instruct:4bit").startswith(f"removed {NAME}:4bit (")


@pytest.mark.parametrize("base", [NAME, "poet-instruct", f"hf.co/{NAME}"])
def test_a_variant_is_listed_and_keeps_its_weights_until_it_is_removed(poet, root, warmlm, base):
    save_variant(ModelChoice(base, "Mario", {"system": "It's me."}))
    assert ["Mario", "0", "MB", "variant"] in [line.split()[:4] for line in warmlm("list").splitlines()]
    assert warmlm("pull", "mario").startswith(f"pulled {NAME} (")
    assert "holds the weights of Mario" in warmlm("rm", NAME)
    assert warmlm("rm", "mario:latest").startswith("removed Mario") and listed(root) == [NAME]
    assert warmlm("rm", NAME).startswith("removed")


def test_pull_follows_the_config_file(hub, folder, warmlm, tmp_path):
    hub.repos |= {"acme/pinned": folder, "acme/other": folder}
    config = tmp_path / "warmlm.toml"
    config.write_text(
        '[server]\nmodel = "owner/tiny"\nrevision = "v1"\n[models.chat]\nmodel = "acme/pinned"\nrevision = "v2"\n'
    )
    for name in ("owner/tiny", "chat", "acme/other"):
        assert warmlm("pull", name, "--config", str(config)).startswith("pulled")
    refs = {ref.parents[1].name.rpartition("-")[2]: ref.name for ref in tmp_path.glob("hub/*/refs/*")}
    assert refs == {"tiny": "v1", "pinned": "v2", "other": "main"}


def test_the_page_of_another_branch_is_not_taken_for_the_main_one(hub, warmlm):
    assert "--revision" in warmlm("pull", "https://huggingface.co/owner/tiny/tree/v2")
    assert hub.requests == 0
