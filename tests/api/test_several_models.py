"""A server with several models, in which a request's `model` picks one."""

import shutil

import pytest
from support.servers import in_process, user

from warmlm.settings import ModelChoice


@pytest.fixture(scope="module")
def library(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny("qwen3_5"), folder / "hybrid")
    broken = shutil.copytree(tiny(), folder / "broken")
    (broken / "tokenizer.json").write_text("{")
    with in_process(tiny(), models=(ModelChoice(str(tiny()), "first"),), models_dir=folder) as client:
        client.folder = folder
        yield client


def loaded(client):
    return {model["id"]: model["loaded"] for model in client.get("/v1/models")["data"]}


def test_a_model_is_loaded_by_the_first_request_that_names_it(library):
    assert loaded(library) == {"first": True, "broken": False, "hybrid": False}
    assert library.chat(model="hybrid", max_tokens=1)["model"] == "hybrid"
    assert library.post("/v1/messages", model="hybrid", messages=[user("Hi")], max_tokens=1)["model"] == "hybrid"
    assert library.chat(max_tokens=1)["model"] == "first"
    assert loaded(library)["hybrid"] and library.get("/v1/models/hybrid")["max_model_len"] == 4096
    health = library.get("/health")
    assert (health["status"], health["model"]) == ("ok", "first")
    assert {model["model"]: model["model_loaded"] for model in health["models"]} == loaded(library)


def test_an_unknown_name_gets_404_with_the_list_and_a_path_is_no_name(library):
    for name in ("gpt-4", str(library.folder / "hybrid"), "../hybrid"):
        error = library.chat(404, model=name)["error"]
        assert error["code"] == "model_not_found" and "first, broken, hybrid" in error["message"]
    error = library.post("/v1/messages", 404, model="claude", messages=[user("Hi")])["error"]
    assert error["type"] == "not_found_error"
    assert library.chat(400, model=["first"])["error"]["param"] == "model"
    assert library.post("/v1/embeddings", 400, model="first", input="a")["error"]["param"] == "model"


def test_a_model_that_cannot_load_fails_only_its_own_requests(library):
    message = library.chat(503, model="broken")["error"]["message"]
    assert "broken failed to load" in message and str(library.folder) not in message
    assert library.get("/health")["status"] == "ok"
    assert library.chat(model="first", max_tokens=1)["model"] == "first"
