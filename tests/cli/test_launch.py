"""`warmlm launch`, with a stand-in for each client that reports what it was given."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.servers import in_process

from warmlm.cli.commands.launch import AGENTS

KEY = "a secret"
STAND_IN = f"""#!{sys.executable} -S
import http.client, json, os, sys
report = {{"arguments": sys.argv[1:], "environment": dict(os.environ)}}
if "--call" in sys.argv:
    link = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    body = {{"max_tokens": 1, "messages": [{{"role": "user", "content": "Hi"}}]}}
    link.request("POST", "/v1/messages", json.dumps(body), {{"x-api-key": os.environ["ANTHROPIC_AUTH_TOKEN"]}})
    report["status"] = link.getresponse().status
print(json.dumps(report))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny(), api_key=KEY) as client:
        yield client


@pytest.fixture
def clients(tmp_path, monkeypatch):
    folder = tmp_path / "it's a bin"
    folder.mkdir()
    for name in AGENTS:
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("WARMLM_CACHE_DIR", str(tmp_path / "it's a cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def launch(command, server, clients, monkeypatch, tmp_path):
    monkeypatch.setenv("WARMLM_API_KEY", KEY)
    monkeypatch.setenv("WARMLM_PORT", str(server.address[1]))

    def run(client):
        result = command("launch", client, "--", "--help", "a b")
        report = json.loads(result.out)
        assert result.status == 7 and report["arguments"][-2:] == ["--help", "a b"]
        assert KEY not in " ".join(report["arguments"]) and not (tmp_path / "home").exists()
        return report["arguments"], report["environment"]

    return run


def test_codex_is_told_the_context_and_offered_apply_patch(launch, server):
    arguments, environment = launch("codex")
    config = tomllib.loads("\n".join(arguments[1:-2:2]))
    provider = config["model_providers"][config["model_provider"]]
    (entry,) = json.loads(Path(config["model_catalog_json"]).read_text())["models"]
    assert (provider["base_url"], environment[provider["env_key"]]) == (f"{server.url}/v1", KEY)
    assert config["model_context_window"] == entry["context_window"] == 4096
    assert (entry["slug"], entry["apply_patch_tool_type"]) == (config["model"], "freeform")


def test_claude_code_is_told_the_context_and_never_gets_the_users_own_key(launch, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's")
    arguments, environment = launch("claude")
    assert (environment["ANTHROPIC_API_KEY"], environment["ANTHROPIC_AUTH_TOKEN"]) == ("", KEY)
    assert (environment["ANTHROPIC_MODEL"], environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (
        server.served.name,
        "4096",
    )
    assert json.loads(Path(arguments[1]).read_text())["env"]["ANTHROPIC_BASE_URL"] == server.url
    assert arguments[2:4] == ["--permission-mode", "default"]


def test_opencode_is_told_its_limits(launch, server):
    config = json.loads(launch("opencode")[1]["OPENCODE_CONFIG_CONTENT"])
    assert config["model"] == f"warmlm/{server.served.name}"
    assert config["provider"]["warmlm"]["models"][server.served.name]["limit"] == {"context": 4096, "output": 1024}


def test_aider_is_told_its_limits(launch):
    arguments, environment = launch("aider")
    flags = dict(argument.split("=", 1) for argument in arguments[:-2])
    assert json.loads(Path(flags["--model-metadata-file"]).read_text())[flags["--model"]]["max_input_tokens"] == 3072
    assert environment["OPENAI_API_KEY"] == KEY


@pytest.mark.parametrize("client", AGENTS)
def test_the_printed_command_does_what_launch_does_and_hides_the_key(launch, command, client):
    printed = command("launch", client, "--print", "--", "--help", "a b")
    report = json.loads(subprocess.run(["sh", "-c", printed.out], capture_output=True).stdout)
    arguments, environment = launch(client)
    added = dict(environment.items() - os.environ.items())
    assert report["arguments"] == arguments and added.items() <= report["environment"].items()
    assert KEY not in printed.out
    assert "4096 tokens, " + ("leaves little room" if client == "aider" else "can't hold") in printed.err


def test_with_no_server_it_serves_the_model_while_the_client_runs(command, clients, no_server, tiny):
    result = command("launch", "claude", tiny(), "--max-seq-len", 512, "--", "--call")
    report = json.loads(result.out)
    assert (report["status"], report["environment"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (200, "512")


def test_a_missing_client_or_server_is_named_with_its_remedy(command, no_server, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "npm install -g @openai/codex" in command("launch", "codex").err
    assert "start one with warmlm serve" in command("launch", "codex", "--print").err


def test_a_server_that_wants_a_key_says_so(command, clients, server):
    assert "set WARMLM_API_KEY" in command("launch", "codex", "--port", server.address[1]).err
