"""A later start imports neither transformers nor huggingface_hub, and gives the same bits as the first."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import support
from support.encoders import write_qwen3
from support.ggufs import byte_tokenizer, converted, write_gguf
from support.hub import local_hub
from support.pictures import write_vision_model
from support.servers import as_process, in_process, user, warmlm

from warmlm import Model

SLOW = ("transformers", "huggingface_hub")
QUESTION = "the ab <|im_end|> é€\n\n"
LISTS_IMPORTS = {"PYTHONPROFILEIMPORTTIME": "1"}
# The process has no HOME, and its user is not in /etc/passwd, as in many containers.
HOMELESS = """
import os, pwd, sys
for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "HF_HOME", "WARMLM_CACHE_DIR"):
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
from warmlm.cli import main
sys.exit(main(sys.argv[1:]))
"""


def imported(log):
    names = {line.rpartition("|")[2].strip() for line in log.splitlines() if line.startswith("import time:")}
    assert "warmlm.cli" in names
    return {name.partition(".")[0] for name in names}


def answers(model):
    if "embedder" in str(model):
        return f"model.embed([{QUESTION!r}])"
    return f"model.chat({QUESTION!r}, max_tokens=6, seed=1, logprobs=True).logprobs"


def as_gguf(path, tiny):
    keys, tensors = converted("llama", "llama")
    grown = {"token_embd.weight", "output.weight"} & tensors.keys()
    tensors |= {name: tensors[name].repeat(4, axis=0)[:320] for name in grown}
    return write_gguf(path, "llama", keys | {"context_length": 4096}, tensors, byte_tokenizer(tiny()))


def test_models_in_a_program(tiny, tmp_path, monkeypatch):
    (tmp_path / "embedder").mkdir()
    write_qwen3(tmp_path / "embedder", "embedder")
    models = [tiny("qwen3_5"), tiny("gpt_oss"), as_gguf(tmp_path / "a.gguf", tiny), tmp_path / "embedder", "owner/tiny"]
    models.append(write_vision_model(tmp_path / "vision", "gemma3"))
    calls = {str(model): answers(model) for model in models}
    first = []
    with local_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repos["owner/tiny"] = shutil.copytree(tiny("gemma3_text"), tmp_path / "published")
        for name, call in calls.items():
            with Model(name) as model:
                first.append(repr(eval(call, {"model": model})))
    program = f"""
import sys, warmlm
for name, call in {calls!r}.items():
    with warmlm.Model(name) as model:
        print(repr(eval(call)))
assert not set({SLOW!r}) & set(sys.modules)
"""
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")}
    assert subprocess.check_output([sys.executable, "-c", program], text=True, env=environment).splitlines() == first


@pytest.fixture(scope="module")
def served_before(tiny, tmp_path_factory):
    """The arguments for a model that has been served, and what it answered."""
    root = tmp_path_factory.mktemp("cache")
    with in_process(tiny(), cache_dir=root) as client:
        choice = client.chat(messages=[user(QUESTION)], max_tokens=4, temperature=0)["choices"][0]
    return (tiny(), "--cache-dir", root), choice["message"]["content"]


@pytest.mark.skipif(sys.platform == "linux" and not shutil.which("g++"), reason="mx.compile needs g++ on a CPU")
def test_a_server_on_the_graph_path(served_before):
    arguments, text = served_before
    paths = [str(Path(support.__file__).with_name("mac")), os.environ.get("PYTHONPATH")]
    on_a_mac = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "WARMLM_TEST_WORKING_SET": str(2**31)}
    with as_process(*arguments, **(on_a_mac if sys.platform == "linux" else {}), **LISTS_IMPORTS) as client:
        choice = client.chat(messages=[user(QUESTION)], max_tokens=4, temperature=0)["choices"][0]
        assert choice["message"]["content"] == text
        assert "runner graph" in client.log() and imported(client.log()).isdisjoint(SLOW)


def test_run(served_before):
    (model, *flags), _ = served_before
    result = warmlm("run", model, "Hello", *flags, "--max-seq-len", 40, "--port", 0, **LISTS_IMPORTS)
    assert result.returncode == 0 and imported(result.stderr).isdisjoint(SLOW)


def test_bridge(served_before):
    (model, *flags), _ = served_before
    request = {"id": 1, "method": "load", "params": {"model": str(model)}}
    command = [sys.executable, "-X", "importtime", "-m", "warmlm", "bridge", *map(str, flags)]
    result = subprocess.run(command, input=json.dumps(request) + "\n", capture_output=True, text=True, timeout=100)
    assert "error" not in result.stdout and "tokenizers" in imported(result.stderr)
    assert imported(result.stderr).isdisjoint(SLOW)


@pytest.mark.parametrize("command", ["--help", "list", "ps"])
def test_the_quick_commands_import_no_large_library(served_before, tmp_path, command):
    flags = {"list": served_before[0][1:], "ps": ("--unix-socket", tmp_path / "none")}.get(command, ())
    log = warmlm(command, *flags, **LISTS_IMPORTS).stderr
    assert imported(log).isdisjoint({*SLOW, "numpy", "mlx", "gguf", "tokenizers", "jinja2", "asyncio"})


def test_commands_need_no_home_folder(served_before, tmp_path):
    (model, *flags), _ = served_before
    for arguments in (["list"], ["run", model, "Hello", "--max-seq-len", 40, "--port", 0]):
        command = [sys.executable, "-c", HOMELESS, *map(str, [*arguments, *flags])]
        subprocess.run(command, check=True, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, timeout=100)
    assert not list(tmp_path.iterdir())
