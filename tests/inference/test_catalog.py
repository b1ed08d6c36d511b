"""Serving several models by name, over a real socket."""

import shutil

import pytest
from support.servers import in_process, user

from warmlm.errors import StartupError
from warmlm.inference import catalog
from warmlm.inference.catalog import Catalog
from warmlm.settings import ModelChoice, Settings

GREEDY = {"max_tokens": 6, "ignore_eos": True}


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
        assert names(client) == ["one", "two", "three"]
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
