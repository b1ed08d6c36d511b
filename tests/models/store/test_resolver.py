"""What a name means, and how a running server learns that it means something new."""

import pytest
from support.stored import into_ollama, llama_gguf, retrain

from warmlm.errors import StartupError
from warmlm.models.store import inventory
from warmlm.models.store.removal import remove
from warmlm.models.store.resolver import open_checkpoint

NAME = "owner/tiny"


@pytest.mark.parametrize("name", [f"{NAME}:latest", f"hf.co/{NAME}", f"huggingface.co/{NAME}:latest"])
def test_each_form_of_a_name_is_one_model_to_every_command(hub, root, name):
    pulled = inventory.pull(name)
    checkpoint = open_checkpoint(name, download=False)
    assert (pulled.name, checkpoint.name, str(checkpoint.path)) == (NAME, NAME, pulled.location)
    assert remove(name, root)


def test_without_download_the_hub_is_never_asked(hub, root):
    with pytest.raises(StartupError, match="not on this machine"):
        open_checkpoint(NAME, download=False)
    assert hub.requests == 0


def test_a_repository_of_one_gguf_file_opens_again_with_no_network(hub, tmp_path):
    hub.repos["owner/small"] = llama_gguf(tmp_path / "repo/model.gguf").parent
    assert open_checkpoint("owner/small").path == open_checkpoint("owner/small", download=False).path


def test_a_pull_that_keeps_the_old_files_is_noticed(folder, root):
    inventory.pull(NAME, revision="v1")
    latest, pinned = open_checkpoint(NAME), open_checkpoint(NAME, revision="v1")
    inventory.pull(NAME)
    assert not latest.stamp.changed()
    retrain(folder)
    inventory.pull(NAME)
    assert latest.stamp.changed() and not pinned.stamp.changed()


def test_an_update_in_ollamas_store_is_noticed(hub, tmp_path):
    place = "registry.ollama.ai/library/tiny/latest"
    into_ollama(tmp_path / "ollama", place, llama_gguf(tmp_path / "old.gguf"))
    checkpoint = open_checkpoint("tiny")
    assert not checkpoint.stamp.changed()
    (tmp_path / "ollama/manifests" / place).rename(tmp_path / "old manifest")
    into_ollama(tmp_path / "ollama", place, llama_gguf(tmp_path / "new.gguf", seed=1))
    assert checkpoint.stamp.changed()
