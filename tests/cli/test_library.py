"""`warmlm pull`, `list`, `rm` and `ps`."""

import shutil

from support.hub import local_hub
from support.servers import in_process


def test_a_model_is_pulled_listed_and_removed(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WARMLM_CACHE_DIR", str(tmp_path / "cache"))
    with local_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repos["owner/tiny"] = shutil.copytree(tiny(), tmp_path / "model")
        refused = command("pull", "owner/tiny", "--memory-limit", "100M")
        assert refused.status == 1 and "model.safetensors" not in dict(hub.fetched)
        pulled = command("pull", "owner/tiny")
        assert pulled.out.startswith("pulled owner/tiny") and "100% of" in pulled.err
        heading, row = command("list").out.splitlines()
        assert row.startswith("owner/tiny") and row.index("download") == heading.index("SOURCE")
        assert command("rm", "owner/tiny").out.startswith("removed owner/tiny")
        assert len(command("list").out.splitlines()) == 1
        assert "warmlm list" in command("rm", "owner/tiny").err


def test_ps_shows_what_is_loaded(command, tiny):
    with in_process(tiny()) as server:
        _, row = command("ps", "--port", server.address[1]).out.splitlines()
    assert (row.split()[0], row.split()[-2:]) == (tiny().name, ["4096", "forever"])


def test_ps_says_when_there_is_no_server(command, no_server):
    assert "no answer from a warmlm server at http://127.0.0.1:" in command("ps").err
