"""Variants, made through Ollama's client, and a config file that is read again."""

import json
import shutil
import signal

import ollama
import pytest
from support.hub import local_hub
from support.servers import as_process, in_process, user, wait_until, warmlm

from warmlm.config.variants import list_variants
from warmlm.settings import ModelChoice

ASK = {"messages": [user("Hi")], "ignore_eos": True}


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "warmlm").mkdir()
    return tmp_path / "warmlm/config.toml"


def served(tiny):
    return in_process("", models=(ModelChoice(str(tiny()), "base", {"temperature": 0.0}),), allow_pull=True)


def reply(client, model, **body):
    answer = client.post("/v1/chat/completions", model=model, **ASK | body)
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


def names(client):
    return [model["id"] for model in client.get("/v1/models")["data"]]


def test_a_variant_answers_as_its_options_say_at_once_and_after_a_restart(tiny):
    turns = [user("Ping"), {"role": "assistant", "content": "Pong"}]
    with served(tiny) as client:
        api = ollama.Client(client.url)
        parameters = {"num_predict": 20, "presence_penalty": 2, "num_ctx": 10**6}
        assert api.create("brief", from_="base", system="Be brief.", parameters=parameters, messages=turns).status
        messages = [{"role": "system", "content": "Be brief."}, *turns, user("Hi")]
        expected = reply(client, "base", messages=messages, max_tokens=20, presence_penalty=2)
        assert reply(client, "brief") == expected != reply(client, "base", messages=messages, max_tokens=20)
        api.copy("brief", "me/twin:v2")
        api.create("brief", from_="brief", system="Be long.")
        assert reply(client, "brief")[1] == expected[1] - 1
    with served(tiny) as client:
        assert (names(client), reply(client, "twin")) == (["base", "brief", "me/twin:v2"], expected)
        ollama.Client(client.url).delete("me/twin:v2")
        assert names(client) == ["base", "brief"]
    with in_process("", models=(ModelChoice(str(tiny()), "a"), ModelChoice(str(tiny()), "b"))) as client:
        assert names(client) == ["a", "b"]
        client.post("/api/create", 403, model="x", **{"from": "a"})
        client.post("/api/copy", 403, source="a", destination="x")


def test_what_a_variant_cannot_honour_is_refused_and_nothing_is_saved(tiny):
    cases = [
        ({"template": "{{ .Prompt }}"}, 400, "template"),
        ({"files": {"a.gguf": "sha256:0"}}, 400, "files"),
        ({"parameters": {"mirostat": 2}}, 400, "mirostat"),
        ({"parameters": {"trust_remote_code": True}}, 400, "trust_remote_code"),
        ({"parameters": {"temperature": "hot"}}, 400, "temperature"),
        ({"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, 400, "images"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "role"),
        ({"system": "x" * 2**20}, 400, "bytes"),
        ({"model": "../up"}, 400, "name"),
        ({"model": "base"}, 400, "another name"),
        ({"from": str(tiny())}, 404, "not served"),
    ]
    with served(tiny) as client:
        for body, status, said in cases:
            assert said in client.post("/api/create", status, **{"model": "new", "from": "base", **body})["error"]
    assert list_variants() == []


def test_a_variant_follows_a_pull_and_keeps_its_weights_from_being_deleted(tiny, tmp_path, monkeypatch):
    with local_hub(monkeypatch, tmp_path / "hub") as hub, in_process("", library=True, allow_pull=True) as client:
        api = ollama.Client(client.url)
        hub.repos["acme/tiny"] = tiny()
        api.pull("acme/tiny")
        api.copy("tiny", "mine")
        old = reply(client, "mine", max_tokens=9, temperature=0)
        hub.repos["acme/tiny"] = tiny(seed=1)
        api.pull("acme/tiny")
        new = [reply(client, name, max_tokens=9, temperature=0) for name in ("mine", "acme/tiny")]
        assert old != new[0] == new[1]
        with pytest.raises(ollama.ResponseError, match="weights of mine"):
            api.delete("acme/tiny")
        api.delete("mine")
        api.delete("acme/tiny")
        assert names(client) == []


def test_a_damaged_variant_spoils_no_other(tiny, config):
    with served(tiny) as client:
        ollama.Client(client.url).copy("base", "good")
    for index, text in enumerate(("{", "[]", json.dumps({"name": "bad", "model": "a", "top_k": -5}))):
        (config.parent / f"variants/{index}.json").write_text(text)
    assert [variant.alias for variant in list_variants()] == ["good"]


def test_sighup_reads_the_file_again_and_a_mistake_keeps_the_old_settings(tiny, config):
    shutil.copytree(tiny(), config.parent / "tiny")

    def table(name, more=""):
        return f'[models.{name}]\nmodel = "./tiny"\n{more}\n'

    def reload(text, said):
        config.write_text(text)
        seen = client.log().count(said)
        client.process.send_signal(signal.SIGHUP)
        wait_until(lambda: client.log().count(said) > seen)

    def tokens(model):
        return client.post("/v1/chat/completions", model=model, **ASK)["usage"]["completion_tokens"]

    config.write_text(table("kept", "max_tokens = 2") + table("changed", "max_tokens = 3") + table("gone"))
    with as_process("--threads", 1) as client:
        assert (tokens("kept"), tokens("changed")) == (2, 3)
        with client.opened(model="gone", max_tokens=1500, ignore_eos=True) as stream:
            good = table("kept", "max_tokens = 2") + table("changed", "max_tokens = 4") + table("new", "max_tokens = 5")
            reload(good, "read the settings again")
            assert list(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert client.get("/v1/models/kept")["loaded"]
        for mistake in ("[models", table("kept", "top_q = 1"), good.replace("./tiny", "./typo", 1)):
            reload(mistake, "the old settings stay")
        assert {name: tokens(name) for name in names(client)} == {"kept": 2, "changed": 4, "new": 5}
        assert client.log().count("loaded kept") == 1
        reload('[server]\napi_key = "sesame"\nhost = "0.0.0.0"\n' + good, "read the settings again")
        assert client.send("GET", "/v1/models").status == 401 and "host needs a restart" in client.log()

    config.write_text("[server]\nport = 1\n" + table("chat", "max_tokens = 3"))
    done = warmlm("run", "chat", "Hi")
    assert done.returncode == 0 and "loading chat" in done.stderr, done.stderr
