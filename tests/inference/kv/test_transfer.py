"""What it costs to move KV between a sequence and the prefix cache, in bytes and evaluations."""

from concurrent.futures import wait

import mlx.core as mx
import numpy as np
import pytest
from support.runners import logits_of, open_store, resume, state_after, stock_runner, take_turn, tokens_of
from support.tiny import RARER_CONFIGS

from warmlm.cache import files, prefix_cache
from warmlm.cache.tree import SNAPSHOT
from warmlm.inference.kv import store as store_module
from warmlm.inference.kv.transfer import Export
from warmlm.inference.runners.base import Span


@pytest.fixture
def evals(monkeypatch):
    calls = []
    for name in ("eval", "async_eval"):
        real = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda *arrays, name=name, real=real: (calls.append(name), real(*arrays))[1])
    return calls


def test_restoring_peaks_under_2_2_times_the_kv():
    runner, tokens = stock_runner("llama", num_hidden_layers=16, head_dim=64), tokens_of(2000)
    store, kv_bytes = open_store(runner), 2000 * runner.layout.row_bytes
    store.cache.keep(tokens, lambda start, end: np.zeros((end - start, runner.layout.row_bytes), np.uint8))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    state = resume(store, [*tokens, 1])
    mx.eval(state.arrays())
    assert state.length == 2000
    assert mx.get_peak_memory() - before < 1.5 * kv_bytes


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
def test_copying_kv_out_is_one_evaluation_that_nothing_waits_for(tmp_path, monkeypatch, evals, name):
    monkeypatch.setattr(prefix_cache, "_SEGMENT_BYTES", 1)
    runner, tokens = stock_runner(name), tokens_of(50)
    store, state = open_store(runner, root=tmp_path), state_after(runner, tokens)
    evals.clear()
    store.keep(tokens, state, snapshot=True, wait=False)
    store.poll()
    assert not wait([store.cache.disk.flushed()], timeout=0.05).done
    assert (evals, list(tmp_path.glob("*/*"))) == (["async_eval"], [])
    (expected,) = logits_of(runner, Span(state, [7], 1))  # the sequence goes on meanwhile
    for _ in range(2):
        store.poll()
    store.cache.disk.flushed().result()
    cached, logits = take_turn(runner, open_store(runner, root=tmp_path), [*tokens, 7])
    assert (cached, logits.tobytes()) == (50, expected.tobytes())


def test_rows_that_are_still_being_copied_are_never_split_or_served():
    runner, tokens = stock_runner("llama"), tokens_of(20)
    store, branch = open_store(runner), [*tokens[:10], 1, 2]
    for each in (tokens, branch):
        store.keep(each, state_after(runner, each), wait=False)
    for each in (tokens, branch):
        cached, logits = take_turn(runner, store, [*each, 7])
        assert cached == len(each)
        assert np.allclose(logits, take_turn(runner, open_store(runner), [*each, 7])[1], atol=1e-5)


def test_a_copy_that_fails_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    def fail(_):
        raise MemoryError

    runner, tokens = stock_runner("llama"), tokens_of(20)
    store = open_store(runner, root=tmp_path)
    monkeypatch.setattr(Export, "finish", fail)
    with pytest.raises(MemoryError):
        store.keep(tokens, state_after(runner, tokens))
    assert store.cache.resumable(tokens) == 0
    store.close().result()
    assert list(tmp_path.glob("*/*")) == []


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize(("conversations", "in_budget"), [(3, True), (0.5, False)])
def test_the_next_turn_takes_its_buffers_over_though_the_cache_is_full(monkeypatch, name, conversations, in_budget):
    runner, tokens = stock_runner(name), tokens_of(200)
    store = open_store(runner, int(conversations * state_after(runner, tokens).nbytes), cache_includes_spare=in_budget)
    store.fit(2**30)
    for seed in range(1, 9):
        take_turn(runner, store, tokens_of(200, seed))
    take_turn(runner, store, tokens)
    imported, real = [], store_module.import_rows
    monkeypatch.setattr(store_module, "import_rows", lambda *a, **k: (imported.extend(a[1]), real(*a, **k)))
    monkeypatch.setattr(store_module, "import_snapshots", None)
    assert (take_turn(runner, store, [*tokens, 1, 2])[0], imported) == (200, [])
    assert store.nbytes <= store.limits.cache or not in_budget
    store.fit(1000)
    assert store.nbytes <= 1000


def test_a_finished_sequence_does_not_keep_its_batchs_memory():
    runner = stock_runner("qwen3_5")
    store, before = open_store(runner), mx.get_active_memory()
    states = [state_after(runner, [index, 1]) for index in range(8)]
    logits_of(runner, *(Span(state, [2], 1) for state in states))
    store.release([0, 1, 2], states[0])
    del states
    mx.synchronize()
    assert mx.get_active_memory() - before < 1.5 * store.nbytes


@pytest.mark.parametrize("name", ["gemma3_text", "llama4"])
def test_a_turn_writes_only_its_own_part_of_a_sliding_window(tmp_path, name):
    wide = {"text_config": RARER_CONFIGS["llama4"]["text_config"] | {"attention_chunk_size": 64}}
    runner, tokens = stock_runner(name, sliding_window=64, **wide if name == "llama4" else {}), tokens_of(160)
    window_bytes = sum(shape.row_bytes for shape in runner.layout.shapes if shape.window)
    seen = set()
    for end in range(100, 161, 5):
        store = open_store(runner, root=tmp_path)  # so that every turn is restored from the files
        cached, logits = take_turn(runner, store, tokens[:end])
        store.close().result()
        new = [files.read_header(path) for path in set(tmp_path.glob("*/*")) - seen]
        seen.update(tmp_path.glob("*/*"))
        (snapshot,) = [header for header in new if header.tokens == [SNAPSHOT]]
        assert (cached, snapshot.width // window_bytes) == ((end - 5, 5) if end > 100 else (0, 63))
    assert np.allclose(logits, take_turn(runner, open_store(runner), tokens)[1], atol=1e-4)
