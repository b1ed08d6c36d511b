"""What commits 92f2fb3 (format 1) and 2b642d3 (format 1.1) stored on disk comes back warm."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.engines import BACKENDS, Driven, assert_same, needs_kernels
from support.old_caches import CONVERSATIONS, SAMPLES, write_tiny
from support.runners import idle
from support.servers import in_process, wait_until

from warmlm.cache import files, folder
from warmlm.cache.tree import SNAPSHOT
from warmlm.migrations import kv_format_1

DATA = Path(__file__).parent.parent / "data"
CACHE = Path("cache")
WARM = [len(tokens) for tokens in CONVERSATIONS]
COLD = [0] * len(CONVERSATIONS)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_sample(version, sample, noise=0.0):
    """Put a sample into the cache folder. `noise` stands for a change of arithmetic."""
    (source,) = (DATA / f"cache-format-{version}" / sample).iterdir()
    old = shutil.copytree(source, CACHE / source.name)
    for path in old.iterdir():
        with files.open_file(path) as (frame, stream):
            head = path.read_bytes()[: stream.tell()]
            rows = stream.read()
        if noise and frame.tokens != [SNAPSHOT]:
            values = (np.frombuffer(rows, np.uint16).astype(np.uint32) << 16).view(np.float32)
            values *= 1 + noise * np.random.default_rng(0).standard_normal(values.size, np.float32)
            path.write_bytes(head + ((values.view(np.uint32) + 2**15) >> 16).astype(np.uint16).tobytes())
        os.utime(path, (0, 0))  # so that only their KV tells the files' order
    return old


def start(sample, kernels="stock", **options):
    options = {"cache_dir": CACHE, "cache_disk": 10**8, **SAMPLES[sample][2], **options}
    return Driven("tiny", kernels, device="cpu", **options)


def after_idling(sample, **options):
    """Start a server, leave it idle, and return how much of each conversation its next start has."""
    driven = start(sample, **options)
    idle(driven.engine.store)
    driven.close()
    driven = start(sample, **options)
    lengths = [driven.cache.resumable(tokens) for tokens in CONVERSATIONS]
    driven.close()
    return lengths


@pytest.mark.parametrize(
    ("version", "sample"),
    [
        *((version, sample) for version in ("1", "1.1") for sample in ("llama", "lfm2", "gemma3_text")),
        *(("1.1", sample) for sample in ("ignored-window", "rounded", "kv-bits")),
    ],
)
def test_every_conversation_comes_back_warm_and_the_old_files_go(version, sample):
    write_tiny(sample)
    old = copy_sample(version, sample)
    assert (after_idling(sample), old.exists()) == (WARM, False)
    warm, cold = start(sample), start(sample, cache_disk=0)
    for tokens in CONVERSATIONS:
        reply = warm.run([*tokens, 7], 1)
        assert reply.usage.cached_tokens == len(tokens)
        assert reply.tokens == cold.run([*tokens, 7], 1).tokens
    warm.close()


def test_a_server_that_is_left_idle_migrates_by_itself(monkeypatch):
    monkeypatch.setenv("WARMLM_KERNELS", "stock")
    write_tiny("lfm2")
    old = copy_sample("1.1", "lfm2")
    with in_process("tiny", cache_dir=CACHE, cache_disk=10**8, device="cpu"):
        wait_until(lambda: not old.exists())
    driven = start("lfm2")
    assert [driven.cache.resumable(tokens) for tokens in CONVERSATIONS] == WARM
    driven.close()


@needs_kernels
def test_format_1_comes_back_warm_on_a_back_end_with_another_type_of_kv():
    write_tiny("llama")
    copy_sample("1", "llama")
    assert after_idling("llama", kernels=BACKENDS[0]) == WARM


def test_no_old_kv_is_served_and_the_order_is_found_though_the_arithmetic_differs():
    write_tiny("llama")
    old = copy_sample("1.1", "llama", noise=0.02)
    assert (after_idling("llama"), old.exists()) == (WARM, False)
    warm, fresh = start("llama"), start("llama", cache_disk=0)
    fresh.run(CONVERSATIONS[0], 1)
    assert_same(warm.run([*CONVERSATIONS[0], 7], 1), fresh.run([*CONVERSATIONS[0], 7], 1), exact=False)
    warm.close()


@pytest.mark.parametrize(("version", "sample"), [("1", "llama"), ("1.1", "rounded")])
def test_a_folder_that_may_be_another_models_is_recomputed_once_and_kept(version, sample):
    write_tiny(sample)
    old = copy_sample(version, sample, noise=0.02)
    before = set(old.iterdir())
    assert after_idling(sample) == WARM
    assert before <= set(old.iterdir())
    driven = start(sample)
    assert idle(driven.engine.store) == 0
    driven.close()
    folder.clear(CACHE)
    assert not old.exists()


@pytest.mark.parametrize(("stored", "served"), [("rounded", "calibrated"), ("calibrated", "rounded")])
def test_a_rounded_and_a_calibrated_copy_leave_each_others_conversations(stored, served):
    write_tiny(served)
    old = copy_sample("1.1", stored)
    before = set(old.iterdir())
    assert (after_idling(served), set(old.iterdir())) == (COLD, before)


@pytest.mark.parametrize("version", ["1", "1.1"])
def test_another_checkpoint_of_the_same_name_is_left_alone(version):
    write_tiny("llama", seed=1, blob="other")
    old = copy_sample(version, "llama")
    before = set(old.iterdir())
    assert (after_idling("llama"), set(old.iterdir())) == (COLD, before)


def test_a_conversation_that_fails_leaves_the_folder_for_the_next_start(monkeypatch, caplog):
    def prefill(state, tokens):
        if tokens[-4:] == CONVERSATIONS[0][-4:]:
            raise RuntimeError("out of luck")
        real(state, tokens)

    write_tiny("llama")
    old, driven = copy_sample("1.1", "llama"), start("llama")
    real = driven.engine.runner.prefill
    monkeypatch.setattr(driven.engine.runner, "prefill", prefill)
    idle(driven.engine.store)
    assert [driven.cache.resumable(tokens) for tokens in CONVERSATIONS] == [14, *WARM[1:]]
    assert ("out of luck" in caplog.text, old.exists()) == (True, True)
    driven.close()
    assert (after_idling("llama"), old.exists()) == (WARM, False)


def test_the_avx512_tier_takes_over_what_a_cpu_without_vnni_stored_as_avx2():
    write_tiny("llama")
    driven = start("llama")
    identity = driven.cache.disk.identity
    driven.close()
    avx2, avx512, neon = (kv_format_1._tags(replace(identity, backend=name)) for name in ("avx2", "avx512", "neon"))
    assert avx2 < avx512
    assert not neon & avx512


def test_an_old_folder_is_listed_by_its_models_name():
    copy_sample("1", "lfm2")
    (summary,) = folder.summarise(CACHE)
    assert (summary.model, summary.tokens, summary.origin) == ("tiny", 49, None)
