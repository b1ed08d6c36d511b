"""Downloads: resumption, refusals before the weights, a busy Hub, and other programs' unfinished work."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from support.formats import fp8, requantized
from support.loaded import change_json, last_logits, loaded
from support.stored import listed, llama_gguf, retrain
from support.tiny import CHATML

from warmlm.errors import StartupError
from warmlm.models.store import download, inventory
from warmlm.models.store.resolver import open_checkpoint, open_model
from warmlm.settings import Settings

NAME = "owner/tiny"


def test_an_interrupted_pull_resumes(hub, folder, root):
    def interrupt(done, total):
        if done > total // 2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        inventory.pull(NAME, progress=interrupt)
    assert listed(root) == []
    assert [(model.name, model.source) for model in inventory.disk_usage(root)] == [(NAME, "unfinished")]
    reports = []
    pulled = inventory.pull(NAME, progress=lambda *report: reports.append(report))
    size = (folder / "model.safetensors").stat().st_size
    first, second = [start for name, start in hub.fetched if name == "model.safetensors"]
    assert first == 0 < second < reports[0][0] and reports == sorted(reports) and reports[-1] == (size, size)
    assert inventory.list_models(root) == [pulled]
    assert last_logits(loaded(pulled.location)) == last_logits(loaded(folder))


def test_a_mirror_that_describes_a_commit_which_it_lacks_still_serves_the_branch(hub, folder, root):
    hub.described_commit = "f" * 40
    pulled = inventory.pull(NAME)
    assert last_logits(loaded(pulled.location)) == last_logits(loaded(folder))
    hub.repos.clear()
    assert str(open_checkpoint(NAME).path) == pulled.location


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


def test_an_unknown_architecture_is_refused_from_its_config_unless_the_user_overrides_it(hub, folder, root, tmp_path):
    change_json(folder / "config.json", model_type="whisper")
    with pytest.raises(StartupError, match="model type is 'whisper'"):
        inventory.pull(NAME)
    assert [name for name, _ in hub.fetched] == ["config.json"] and not list(tmp_path.glob("hub/models--*/*/*/*"))
    assert open_checkpoint(NAME, overrides={"model_type": "llama"}).weight_bytes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "whisper"}, "architecture is 'whisper'"),
        ({"tensors": {"z.weight": ("IQ2_XXS", np.zeros((96, 66), np.uint8))}, "split_max_tensors": 12}, "IQ2_XXS"),
    ],
)
def test_a_gguf_file_is_refused_from_the_header_of_any_of_its_parts(hub, tmp_path, options, words):
    hub.repos["owner/tiny-GGUF"] = llama_gguf(tmp_path / "repo/tiny-Q4_K_M.gguf", **options).parent
    with pytest.raises(StartupError, match=words):
        inventory.pull("owner/tiny-GGUF")
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize("request_word", ["GET /api/models", "HEAD /owner", "GET /owner", "model.safetensors"])
def test_a_busy_hub_is_tried_again(hub, root, monkeypatch, request_word):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    hub.failures[request_word] = [503, 502]
    inventory.pull(NAME)
    assert hub.failures[request_word] == [] and listed(root) == [NAME]


@pytest.mark.parametrize(("status", "tries", "words"), [(429, 3, "429"), (503, 3, "503"), (404, 1, "spelling")])
def test_the_tries_are_bounded(hub, root, monkeypatch, status, tries, words):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    hub.failures["/"] = [status] * 9
    with pytest.raises(StartupError, match=words):
        inventory.pull(NAME)
    assert hub.requests == tries


def test_an_update_that_fails_leaves_the_old_revision_in_use(hub, folder, root):
    old = inventory.pull(NAME)
    retrain(folder)
    change_json(folder / "tokenizer_config.json", comment="new")
    hub.failures["tokenizer_config.json"] = [403] * 9
    with pytest.raises(StartupError):
        inventory.pull(NAME)
    assert str(open_checkpoint(NAME, download=False).path) == old.location


@pytest.fixture
def left_out(root, folder):
    """The snapshot of a download that has no template, and no list of the files on the Hub."""

    def make():
        change_json(folder / "tokenizer_config.json", chat_template=None)
        elsewhere = root.with_name("elsewhere")
        snapshot = snapshot_download(NAME, ignore_patterns="*.jinja", cache_dir=elsewhere)
        shutil.copytree(elsewhere, constants.HF_HUB_CACHE, symlinks=True, ignore=shutil.ignore_patterns("trees"))
        return snapshot.replace(str(elsewhere), constants.HF_HUB_CACHE)

    return make


def test_a_download_gets_the_template_that_another_program_left_out(folder, left_out):
    (folder / "chat_template.jinja").write_text(CHATML)
    left_out()
    assert (open_model(Settings(model=NAME)).path / "chat_template.jinja").read_text() == CHATML


def test_a_template_that_may_be_missing_is_never_passed_over(hub, folder, left_out, monkeypatch):
    (folder / "chat_template.jinja").write_text(CHATML)
    snapshot = left_out()
    hub.requests = 0
    for name, may_download in ((NAME, False), (snapshot, True)):
        with pytest.raises(StartupError, match="warmlm pull owner/tiny"):
            open_model(Settings(model=name), download=may_download)
    assert open_model(Settings(model=NAME, chat_template=CHATML)) and hub.requests == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="can't be reached"):
        open_model(Settings(model=NAME))


def test_the_hub_is_asked_only_once_about_a_model_that_has_no_template(hub, left_out):
    left_out()
    open_model(Settings(model=NAME))
    hub.requests = 0
    assert open_model(Settings(model=NAME)) and hub.requests == 0
