"""`warmlm search`, on a stand-in for the Hub."""

import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support.ggufs import write_gguf
from support.loaded import change_json
from support.stored import llama_gguf

from warmlm.models import fit
from warmlm.models.store import search

GGUF = {"gguf": {"architecture": "llama"}, "tags": ["gguf"]}
LLAMA = {"config": {"model_type": "llama"}}


def backend(name="avx2", tier=True):
    return SimpleNamespace(name=name, tier=tier, memory_within=lambda limit: limit)


@pytest.fixture
def poets(hub, folder, tmp_path):
    for name in ("poet-Q8_0.gguf", "poet-Q4_K_M.gguf", "mmproj-F16.gguf"):
        llama_gguf(tmp_path / "ggufs" / name)
    llama_gguf(tmp_path / "tiniest/poet-IQ1_S.gguf")
    nibbles = shutil.copytree(folder, tmp_path / "nibbles")
    change_json(nibbles / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    listed = {
        "a/poet": (folder, {**LLAMA, "downloads": 900}),
        "a/poet-GGUF": (tmp_path / "ggufs", {**GGUF, "downloads": 5}),
        "a/poet-mlx": (folder, {**LLAMA, "tags": ["mlx"], "downloads": 7, "gated": "manual"}),
        "a/poet-bnb": (nibbles, LLAMA),
        "a/poet-IQ1": (tmp_path / "tiniest", GGUF),
        "a/poet-pickled": (tmp_path / "tiniest", LLAMA),
        "a/poet-odd": (tmp_path / "ggufs", {"gguf": {"architecture": "odd"}}),
        "a/poet-speech": (folder, {**LLAMA, "pipeline_tag": "text-to-speech"}),
        "a/poet-whisper": (folder, {"config": {"model_type": "whisper"}}),
        "a/poet-broken": (folder, {"config": ["llama"]}),
        "a/poet\x1b[2J": (folder, LLAMA),
        "a/bard": (folder, LLAMA),
    }
    for name, (files, entry) in listed.items():
        hub.repos[name], hub.listed[name] = files, entry


def test_only_what_can_run_is_shown_under_a_name_that_pull_takes(poets, warmlm):
    rows = [line.split() for line in warmlm("search", "poet", "--device", "cpu").splitlines()[1:]]
    assert [(row[0], row[1], *row[4:]) for row in rows] == [
        ("a/poet-GGUF:Q4_K_M", "GGUF", "yes", "5"),
        ("a/poet", "safetensors", "yes", "900"),
        ("a/poet-mlx", "MLX", "yes", "7", "gated"),
    ]
    name, _, size, unit, *_ = rows[0]
    assert warmlm("pull", name) == f"pulled {name} ({size} {unit})\n"
    assert "found no model" in warmlm("search", "nothing")


def test_a_mac_gets_mlx_first(poets):
    mac = search.Search(backend("metal", None), 2**36)
    assert mac.find("poet")[0].name == "a/poet-mlx"
    assert {each.form for each in mac.suggest()} == {"MLX"}


def test_fit_counts_quantising_and_conversion(poets, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "room_beside", lambda nbytes, limit, loaded: limit - nbytes)

    def fits(name, limit, tier=True):
        return {each.name: each.fits for each in search.Search(backend(tier=tier), limit).find("poet")}[name]

    nbytes = (folder / "model.safetensors").stat().st_size
    assert [fits("a/poet", limit) for limit in (nbytes + 1, nbytes, 1)] == ["yes", "with --quantize 4", "no"]
    nbytes = (tmp_path / "ggufs/poet-Q4_K_M.gguf").stat().st_size
    assert [fits("a/poet-GGUF:Q4_K_M", nbytes + 1, tier) for tier in (True, None)] == ["yes", "maybe"]


def test_a_search_is_bounded_in_requests_and_in_time(hub, tmp_path, warmlm, monkeypatch):
    files = llama_gguf(tmp_path / "ggufs/poet-Q4_K_M.gguf").parent
    for number in range(60):
        hub.repos[f"a/poet{number}"], hub.listed[f"a/poet{number}"] = files, GGUF
    monkeypatch.setattr(search, "MAX_RESULTS", 4)
    hub.failures["poet1/tree"] = [404]
    searching = search.Search(backend(), 2**36)
    assert (len(searching.find("poet")), searching.unanswered, hub.requests) == (3, 1, 6)
    stalled = threading.Event()
    monkeypatch.setattr(search, "SECONDS", 0.05)
    monkeypatch.setattr(search, "_list", lambda *_: stalled.wait(10))
    assert "did not answer" in warmlm("search", "poet")
    stalled.set()


def test_a_gguf_mixture_fits_with_its_experts_on_disk_and_no_dense_familys_header_is_read(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "room_beside", lambda nbytes, limit, loaded: limit - nbytes)
    stack = np.zeros((8, 64, 64), np.float32)
    experts = {f"blk.{layer}.ffn_up_exps.weight": stack for layer in range(2)}
    for name, family, tensors in (("moe", "qwen3moe", experts), ("llama", "llama", {}), ("dense", "qwen3", {})):
        tensors = {"token_embd.weight": np.zeros((32, 64, 64), np.float32), **tensors}
        (tmp_path / name).mkdir()
        write_gguf(tmp_path / name / f"{name}-Q4_K_M.gguf", family, {"expert_used_count": 2}, tensors)
        hub.repos[f"a/poet-{name}"] = tmp_path / name
        hub.listed[f"a/poet-{name}"] = {"gguf": {"architecture": family}, "tags": ["gguf"]}

    def fits(limit):
        return {each.name.split(":")[0]: each.fits for each in search.Search(backend(), limit).find("poet")}

    assert fits(6 * stack.nbytes)["a/poet-moe"] == "with experts on disk"
    assert fits(4 * stack.nbytes) == {"a/poet-moe": "no", "a/poet-llama": "no", "a/poet-dense": "no"}
    assert {name for name, _ in hub.fetched} == {"moe-Q4_K_M.gguf", "llama-Q4_K_M.gguf"}


def test_suggestions_follow_the_memory_and_need_no_network(hub, warmlm):
    small, large = (search.Search(backend(), gigabytes * 2**30).suggest() for gigabytes in (8, 64))
    assert small[0].nbytes < 8 * 2**30 < large[0].nbytes
    assert large[0].name in warmlm("search", "--memory-limit", "64GB", "--device", "cpu")
    assert "no suggested model fits" in warmlm("search", "--memory-limit", "300MB")
    assert hub.requests == 0
