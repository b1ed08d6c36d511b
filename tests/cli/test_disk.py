"""What `list`, `rm` and `cache clear` do with the conversations of a model and of its quantised copy."""

import shutil
import sys

import pytest
from support.hub import local_hub
from support.servers import in_process
from support.stored import listed, pack

from warmlm.cache.folder import summarise
from warmlm.models.store.resolver import open_checkpoint

NAME = "owner/tiny"


@pytest.fixture
def root(tiny, tmp_path, monkeypatch):
    """A cache folder after one chat with a download, and one with its copy."""
    root = tmp_path / "cache"
    monkeypatch.setenv("WARMLM_CACHE_DIR", str(root))
    with local_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repos[NAME] = shutil.copytree(tiny(), tmp_path / "model")
        for options in ({}, {"quantize": 8, "quantize_effort": "none"}):
            with in_process(NAME, cache_dir=root, cache_disk=2**24, **options) as client:
                client.chat(max_tokens=2)
        assert len(summarise(root)) == 2
        yield root


def test_rm_takes_a_models_conversations_and_leaves_those_of_its_copy(command, root):
    command("rm", NAME)
    assert [each.origin.quantize for each in summarise(root)] == [8]
    assert [row.split()[0] for row in command("list").out.splitlines()] == ["NAME", f"{NAME}:8bit"]
    command("rm", f"{NAME}:8bit")
    assert not [path for path in root.rglob("*") if path.is_file()]


def test_cache_clear_never_takes_a_copy(command, root):
    packed = pack(root, open_checkpoint(NAME))
    command("cache", "clear", "--conversations")
    assert packed.exists() and not summarise(root)
    assert packed.name in command("cache", "list").out
    assert "copies of models stay" in command("cache", "clear").out
    assert not packed.exists() and listed(root) == [NAME, f"{NAME}:8bit"]


def test_list_adds_up_a_models_forms_and_rm_can_take_only_the_packed_weights(command, root, monkeypatch):
    packed = pack(root, open_checkpoint(NAME))
    assert "in all" not in command("list").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    summary = command("list").out
    assert "in all" in summary and f"`warmlm rm {NAME}` keeps only those" in summary and "--no-mmap" in summary
    command("rm", "--packed", NAME)
    assert not packed.exists() and listed(root) == [NAME, f"{NAME}:8bit"] and len(summarise(root)) == 2
    assert "--no-mmap" not in command("list").out
