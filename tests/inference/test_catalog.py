"""Serving several models by name, over a real socket."""

import os
import shutil
import threading

import pytest
from support.engines import needs_kernels
from support.hub import local_hub
from support.loaded import change_json
from support.pictures import write_vision_model
from support.servers import CHAT, as_process, in_process, user, wait_until

from warmlm.errors import StartupError
from warmlm.inference import catalog
from warmlm.inference.catalog import Catalog
from warmlm.inference.runners.choose import choose_runner
from warmlm.models.store.inventory import pull
from warmlm.settings import ModelChoice, Settings

GREEDY = {"max_tokens": 6, "ignore_eos": True}
NAMES = ("bare", "bare:latest", "tagged", "bare:7b")


def names(client):
    return [model["id"] for model in client.get("/v1/models")["data"]]


def text(reply):
    return reply["choices"][0]["message"]["content"]


def test_a_request_picks_a_model_which_loads_on_demand_with_its_own_options(tiny):
    models = (
        ModelChoice(str(tiny()), "dense", {"system": "Be brief."}),
        ModelChoice(str(tiny("lfm2")), "hybrid", {"max_seq_len": 300}),
        ModelChoice(str(tiny("gpt_oss")), "experts"),
    )
    with in_process(tiny(), models=models, max_seq_len=100_000) as client:
        assert [bool(handle.model) for handle in client.catalog.handles] == [True, False, False]
        replies = {name: client.chat(model=name, **GREEDY) for name in ("hybrid", "dense")}
        assert [bool(handle.model) for handle in client.catalog.handles] == [True, True, False]
        assert [reply["model"] for reply in replies.values()] == ["hybrid", "dense"]
        assert text(replies["hybrid"]) != text(replies["dense"]) == text(client.chat(**GREEDY))
        assert replies["dense"]["usage"]["prompt_tokens"] > replies["hybrid"]["usage"]["prompt_tokens"] + 9
        assert client.chat(400, model="hybrid", messages=[user("x" * 400)])["error"]["code"]
        for unknown in ("other", str(tiny()), "HuggingFaceTB/SmolLM2-135M-Instruct"):
            assert "dense, hybrid, experts" in client.chat(404, model=unknown)["error"]["message"]


def test_a_folder_of_models_is_followed_and_a_bad_one_spoils_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_RESCAN_SECONDS", 0)
    shutil.copytree(tiny(), tmp_path / "one")
    with in_process("", models_dir=tmp_path) as client:
        assert (names(client), client.get("/health")["status"]) == (["one"], "ok")
        assert "model is needed" in client.chat(400)["error"]["message"]
        broken = shutil.copytree(tiny(), tmp_path / "two")
        (broken / "tokenizer.json").rename(tmp_path / "away")
        client.chat(503, model="two")
        client.chat(model="one", **GREEDY)
        (tmp_path / "away").rename(broken / "tokenizer.json")
        client.chat(model="two", **GREEDY)
        shutil.copytree(tiny(), tmp_path / "three")
        assert names(client) == ["one", "three", "two"]
        shutil.rmtree(tmp_path / "three")
        assert names(client) == ["one", "two"]


@pytest.mark.parametrize(
    ("options", "said"),
    [({"aliases": ("a", "a")}, "two models would be called a"), ({"revision": "v1"}, "--revision can't apply")],
)
def test_what_is_ambiguous_with_several_models_is_refused(tiny, options, said):
    options = dict(options)
    models = tuple(ModelChoice(str(tiny()), alias) for alias in options.pop("aliases", ("a", "b")))
    several = Catalog(Settings(models=models, **options))
    several.start()
    with pytest.raises(StartupError, match=said):
        several.ready.result()
    several.stop()


def test_one_missing_model_of_several_is_refused_with_the_reason_until_it_comes(tiny, tmp_path):
    models = (ModelChoice(str(tmp_path / "private folder" / "late"), "late"), ModelChoice(str(tiny()), "here"))
    with in_process("", models=models) as client:
        message = client.chat(400, model="late")["error"]["message"]
        assert "there is no folder" in message and "private" not in message
        assert names(client) == ["here"] and client.chat(model="here", **GREEDY)
        assert [model["status"] for model in client.get("/health")["models"]] == ["failed", "loaded"]
        shutil.copytree(tiny(), models[0].model)
        assert client.chat(model="late", **GREEDY)["model"] == "late"


def test_a_listing_tells_the_truth_before_a_load(tiny, tmp_path):
    change_json(shutil.copytree(tiny(), tmp_path / "speech") / "config.json", model_type="whisper")
    weights = shutil.copytree(tiny(), tmp_path / "half") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    shutil.copytree(tiny("lfm2"), tmp_path / "text")
    write_vision_model(tmp_path / "images", "idefics3")
    with in_process("", models_dir=tmp_path) as client:
        before = client.get("/v1/models")["data"]
        assert [(model["id"], "vision" in model["capabilities"]) for model in before] == [("images", 1), ("text", 0)]
        assert "whisper" in client.chat(400, model="speech")["error"]["message"]
        assert client.send("POST", CHAT, {"model": "half", "messages": [user("Hi")]}).status in (400, 404)
        for model in before:
            client.chat(model=model["id"], **GREEDY)
        assert client.get("/v1/models")["data"] == [{**model, "loaded": True} for model in before]


def test_latest_is_the_same_model_everywhere_and_shared_weights_share_no_digest(tiny):
    models = (ModelChoice(str(tiny()), "bare"), ModelChoice(str(tiny()), "tagged:latest", {"system": "Be brief."}))
    with in_process("", models=models) as client:
        for path in (CHAT, "/v1/messages", "/api/chat"):
            ask = {"messages": [user("Hi")], "max_tokens": 1, "options": {"num_predict": 1}}
            statuses = [client.send("POST", path, {**ask, "model": name}).status for name in NAMES]
            assert statuses == [200, 200, 200, 404]
        assert client.get("/v1/models/bare:latest")["id"] == "bare"
        assert len({model["digest"] for model in client.get("/api/tags")["models"]}) == 2


def test_files_that_change_during_a_load_are_read_again(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edits = [50.0]

    def edit_first(*arguments, **options):
        if edits:
            change_json(folder / "config.json", rope_theta=edits.pop())
        return choose_runner(*arguments, **options)

    monkeypatch.setattr("warmlm.inference.loaders.decode.choose_runner", edit_first)
    with in_process(folder) as edited, in_process(tiny(rope_theta=50.0)) as clean:
        assert edited.served.info.is_stale is False
        assert edited.chat(logprobs=True, **GREEDY)["choices"] == clean.chat(logprobs=True, **GREEDY)["choices"]


@needs_kernels
def test_packed_weights_that_are_cut_short_cost_one_error_and_leave_no_wrong_kv(tiny, tmp_path):
    # In a process of its own, since every model of the process is loaded again.
    folder = tiny(hidden_size=1024, intermediate_size=4096, num_hidden_layers=3, dtype="bfloat16")
    with as_process(folder, "--cache-dir", tmp_path, "--threads", 1) as client:
        expected = client.chat(logprobs=True, **GREEDY)["choices"]
        (packed,) = (tmp_path / "packed").iterdir()
        packed.chmod(0o600)
        os.truncate(packed, 0)
        client.chat(500, **GREEDY)
        assert client.chat(logprobs=True, **GREEDY)["choices"] == expected


def test_a_short_name_or_a_url_is_served_under_the_models_own_name(tiny, tmp_path, monkeypatch):
    with local_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repos |= {"acme/Tiny": tiny(), "acme/Other": tiny(seed=1)}
        pull("acme/Tiny")
        models = (ModelChoice("tiny"), ModelChoice("https://huggingface.co/acme/Other"))
        with in_process("", models=models) as client:
            assert names(client) == ["acme/Tiny", "acme/Other"]
            assert "did you mean acme/Other" in client.chat(404, model="Otter")["error"]["message"]


def test_the_request_timeout_also_bounds_the_wait_for_a_load(tiny, monkeypatch):
    may_load = threading.Event()

    def held_up(*arguments, **options):
        may_load.wait(60)
        return choose_runner(*arguments, **options)

    models = (ModelChoice(str(tiny()), "first"), ModelChoice(str(tiny()), "slow"))
    with in_process("", models=models, request_timeout=0.05) as client:
        monkeypatch.setattr("warmlm.inference.loaders.decode.choose_runner", held_up)
        assert "--request-timeout" in client.chat(504, model="slow")["error"]["message"]
        may_load.set()
        wait_until(lambda: client.get("/v1/models/slow")["loaded"])
