"""`warmlm show` and `warmlm stop`."""

import pytest
from support.servers import in_process
from support.tiny import THINKING

from warmlm.inference.manager import ModelManager


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny(template=THINKING)) as client:
        yield client


def test_show_says_the_same_with_no_server_and_loads_nothing(command, no_server, server, tiny, monkeypatch):
    served = command("show", server.served.name, "--port", server.address[1]).out
    assert "llama" in served and "4096" in served and "thinking" in served
    monkeypatch.delattr(ModelManager, "add")
    assert command("show", tiny(template=THINKING)).out == served
    assert command("show", tiny(template=THINKING), "--template").out.strip() == THINKING.strip()


def test_show_refuses_what_is_not_a_model(command, server, tmp_path):
    result = command("show", tmp_path / "missing", "--port", server.address[1])
    assert (result.status, result.out) == (1, "") and "missing" in result.err


def test_stop_unloads_only_the_model_that_it_names(command, server):
    name, port = server.served.name, server.address[1]
    mistyped = command("stop", "other", "--port", port)
    assert mistyped.status == 1 and name in mistyped.err and server.get("/api/ps")["models"]
    assert command("stop", f"{name}:latest", "--port", port).out == f"{name} was unloaded\n"
    assert not server.get("/api/ps")["models"]
    assert command("stop", name, "--port", port).out == f"{name} is not loaded\n"


def test_stop_says_when_there_is_no_server(command, no_server):
    assert "no answer from a warmlm server" in command("stop", "any").err
