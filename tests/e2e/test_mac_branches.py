"""A server that takes the branches for Metal and macOS, on MLX's CPU. `support/mac` says what stands in for what."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import support
from huggingface_hub import constants
from support.encoders import write_qwen3
from support.ggufs import byte_tokenizer, converted, random_blocks, write_gguf
from support.hub import local_hub
from support.servers import as_process, in_process, user, warmlm, worker
from support.templates import FORECAST

from warmlm.models import fit

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="a Mac takes these branches in every test"),
    pytest.mark.skipif(not shutil.which("g++"), reason="mx.compile needs g++ on a CPU"),
]

STORY = [user("Seven jars stand on the third shelf. " * 8)]
MEGABYTE = 2**20


def on_a_mac(working_set=2048 * MEGABYTE):
    paths = [str(Path(support.__file__).with_name("mac")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "WARMLM_TEST_WORKING_SET": str(working_set)}


def write_quantised(path, tiny, architecture="llama"):
    """Writes a GGUF file whose matrices are Q4_K and Q6_K, as those of a Q4_K_M file are."""
    keys, tensors = converted(architecture, architecture)
    keys |= {"embedding_length": 256, "feed_forward_length": 256, "attention.key_length": 64, "context_length": 4096}
    for seed, (name, tensor) in enumerate(tensors.items()):
        shape = [320 if size == 96 else 4 * size for size in tensor.shape]
        type_name = "Q6_K" if "ffn_down" in name else "Q4_K"
        tensors[name] = (type_name, random_blocks(type_name, shape, seed)) if tensor.ndim == 2 else np.ones(shape)
    path.parent.mkdir(exist_ok=True)
    return write_gguf(path, architecture, keys, tensors, byte_tokenizer(tiny()))


def best_logprobs(client, **options):
    reply = client.chat(**{"messages": STORY, "max_tokens": 1, **options}, logprobs=True, top_logprobs=3)
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_the_main_job(tiny, tmp_path, kind):
    model = tiny("gemma3_text", dtype="bfloat16") if kind == "folder" else write_quantised(tmp_path / "a.gguf", tiny)
    with in_process(model) as reference:
        expected = best_logprobs(reference)
    embedder = write_qwen3(tmp_path / "embedder", "embedder")
    arguments = (model, "--cache-dir", tmp_path / "cache")
    with as_process(*arguments, "--embedding-model", embedder, **on_a_mac()) as mac:
        assert (mac.get("/health")["kernels"], mac.get("/health")["runner"]) == ("metal", "graph")
        assert f"wired: {2048 * MEGABYTE}" in mac.log()
        assert best_logprobs(mac) == pytest.approx(expected, abs=0.1)
        first = mac.chat(messages=STORY, max_tokens=12, ignore_eos=True)
        turns = [*STORY, first["choices"][0]["message"], user("Go on.")]
        assert cached(mac.chat(messages=turns, max_tokens=2)) >= first["usage"]["prompt_tokens"] - 1

        schema = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": FORECAST}}
        options = [{"temperature": 1, "presence_penalty": 1, "max_tokens": 8, "n": 2}, {"response_format": schema}]
        with ThreadPoolExecutor() as pool:
            sampled, constrained = pool.map(lambda each: mac.chat(**each)["choices"], options)
        assert len(sampled) == 2
        jsonschema.validate(json.loads(constrained[0]["message"]["content"]), FORECAST)
        assert np.linalg.norm(mac.post("/v1/embeddings", input="a")["data"][0]["embedding"]) == pytest.approx(1, 0.01)
        assert all(each["size_vram"] == each["size"] > 0 for each in mac.get("/api/ps")["models"])
        assert mac.get("/metrics")["memory"]["resident_bytes"] == 200 * MEGABYTE
        assert "Traceback" not in mac.log()
    assert mac.process.returncode == 0
    with as_process(*arguments, **on_a_mac()) as mac:
        assert cached(mac.chat(messages=turns, max_tokens=1)) > first["usage"]["prompt_tokens"]


def test_two_macs_share_a_model(tiny):
    with in_process(tiny()) as reference:
        expected = best_logprobs(reference)
    with (
        worker("--model", tiny(), **on_a_mac()) as other,
        as_process(tiny(), "--workers", other.address, **on_a_mac()) as root,
    ):
        assert best_logprobs(root) == pytest.approx(expected, abs=0.01)


def test_a_download_is_judged_by_metals_working_set_and_by_its_size_once_loaded(tiny, tmp_path, monkeypatch):
    file = write_quantised(tmp_path / "repo/tiny-Q4_K_M.gguf", tiny)
    # The file would just fit, but MLX's formats are larger than its own.
    working_set = (128 * MEGABYTE + file.stat().st_size + 4096) * 16 // 15
    assert working_set - fit.memory_margin(working_set) > file.stat().st_size
    with local_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repos["owner/tiny-GGUF"] = file.parent
        places = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        refused = warmlm("pull", "owner/tiny-GGUF", **places, **on_a_mac(working_set))
        assert "sudo sysctl iogpu.wired_limit_mb=" in refused.stderr and "--memory-limit" not in refused.stderr
        assert not list((tmp_path / "hub").rglob("*.gguf"))
        assert warmlm("pull", "owner/tiny-GGUF", **places, **on_a_mac(working_set + MEGABYTE)).returncode == 0


@pytest.mark.parametrize(("flags", "said"), [(["--compare"], "on metal: A stand-in"), ([], "metal")])
def test_bench_runs_on_the_gpu(tiny, flags, said):
    done = warmlm("bench", *flags, tiny(), **on_a_mac())
    assert done.returncode == 0 and said in done.stdout, done.stderr
