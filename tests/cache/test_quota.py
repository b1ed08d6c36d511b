"""--cache-disk is one budget for every folder, whoever writes to it."""

import os
import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import IDENTITY, found, keep, open_cache, stored

from warmlm.cache import disk as disk_module
from warmlm.cache import files, folder
from warmlm.cache.quota import Quota

MODELS = [IDENTITY, replace(IDENTITY, kv_bits=8), replace(IDENTITY, is_draft=True)]


def on_disk(root):
    return sum(path.stat().st_size for path in root.rglob("*.safetensors"))


def flush(*caches):
    for cache in caches:
        cache.disk.flushed().result()


@pytest.fixture
def size(tmp_path_factory):
    """A little more than a file of 50 tokens takes."""
    (path,) = stored(tmp_path_factory.mktemp("kv"), [0] * 50)
    return path.stat().st_size + 16


@pytest.fixture
def own_processes(monkeypatch):
    """Caches share nothing but the folder, as if each were in a process of its own."""
    monkeypatch.setattr(disk_module, "quota_of", Quota)


@settings(max_examples=30)
@given(
    steps=st.lists(st.tuples(st.integers(0, 2), st.lists(st.integers(0, 1), min_size=1, max_size=8), st.booleans())),
    budget=st.integers(1000, 6000),
)
def test_any_history_of_several_models_keeps_the_budget_and_strands_no_file(tmp_path_factory, steps, budget):
    root = tmp_path_factory.mktemp("kv")
    caches = [open_cache(root, 0, budget, identity=each) for each in MODELS]
    for number, tokens, reloads in steps:
        found(caches[number], tokens)
        flush(caches[number])
        keep(caches[number], tokens)
        flush(caches[number])
        if reloads:
            caches[number].close().result()
            caches[number] = open_cache(root, 0, budget, identity=MODELS[number])
        assert on_disk(root) <= budget
    assert sum(open_cache(root, identity=each).disk.tree.nbytes for each in MODELS) == on_disk(root)


def test_the_least_recently_used_of_any_model_goes_first_loaded_or_not(tmp_path, size):
    stored(tmp_path, [1] * 50, identity=MODELS[1])
    target, draft = (open_cache(tmp_path, 0, 4 * size, identity=MODELS[number]) for number in (0, 2))
    for cache, first in ((target, 2), (draft, 3), (target, 4)):
        keep(cache, [first] * 50)
        flush(cache)
    found(target, [2] * 50)
    keep(target, [5] * 50)
    flush(target)
    assert not folder.model_folder(tmp_path, MODELS[1]).exists()
    assert on_disk(tmp_path / "drafts")
    keep(target, [6] * 50)
    flush(target)
    assert [found(draft, [3] * 50), *(found(target, [first] * 50) for first in (2, 4, 5, 6))] == [0, 50, 50, 50, 50]


@pytest.mark.parametrize("version", ["kv1-", folder.FOLDER_PREFIX])
def test_an_unloaded_models_conversation_loses_only_its_end(tmp_path, size, version):
    paths = stored(tmp_path, [1] * 50, [1] * 100, [1] * 150, identity=MODELS[1])
    if version == "kv1-":  # which marked only the last file of a prefix as used
        for age, path in enumerate(paths):
            os.utime(path, (age, age))
    other = paths[0].parent.rename(tmp_path / f"{version}{'0' * 16}")
    stored(tmp_path, [2] * 50, disk=3 * size)
    assert [file.start for file in folder.list_files(other)] == [0, 50]


def test_a_conversation_that_outgrows_the_budget_keeps_its_start(tmp_path, size):
    stored(tmp_path, *([1] * end for end in range(50, 400, 50)), disk=3 * size)
    assert found(open_cache(tmp_path), [1] * 350) == 150


def test_processes_keep_the_budget_together(tmp_path, size, own_processes):
    budget = 64 * size
    caches = [open_cache(tmp_path, 0, budget, identity=each) for each in MODELS[:2]]
    for number in range(200):
        keep(caches[number % 2], [number] * 50)
        flush(*caches)
        assert on_disk(tmp_path) <= budget * (1 + 1 / 16) + size
    assert all(found(caches[number % 2], [number] * 50) == 50 for number in range(145, 200))


def test_a_prefix_that_another_process_evicted_is_written_again_from_memory(tmp_path, size, own_processes):
    cache = open_cache(tmp_path)
    keep(cache, [1] * 50)
    flush(cache)
    stored(tmp_path, [2] * 50, disk=size, identity=MODELS[1])
    assert found(cache, [1] * 60) == 50
    flush(cache)
    keep(cache, [1] * 60)
    cache.close().result()
    assert found(open_cache(tmp_path), [1] * 60) == 60


def test_the_work_of_a_write_does_not_grow_with_a_full_folder(tmp_path, size, monkeypatch):
    def stats_for_160_writes(count):
        cache = open_cache(tmp_path / str(count), 0, count * size)
        for number in range(count + 160):
            if number == count:
                calls.clear()
            keep(cache, [number] * 50)
            flush(cache)
        cache.close().result()
        return len(calls)

    calls, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *a, **k: calls.append(a) or stat(*a, **k))
    assert 160 < stats_for_160_writes(640) < 1.5 * stats_for_160_writes(64)


@pytest.mark.parametrize(("module", "stuck"), [(files, "write"), (os, "unlink"), (os, "utime")])
def test_a_stuck_disk_stops_no_use_eviction_or_close(tmp_path, size, monkeypatch, module, stuck):
    def wait_then_work(*arguments):
        threads.add(threading.current_thread())
        gate.wait(20)
        return work(*arguments)

    stored(tmp_path, [0] * 50, [1] * 50, [2] * 50)
    gate, threads, work = threading.Event(), set(), getattr(module, stuck)
    monkeypatch.setattr(module, stuck, wait_then_work)
    caches = [open_cache(tmp_path, disk=2 * size, identity=each) for each in MODELS[:2]]
    for number in range(3, 9):
        keep(caches[number % 2], [number] * 50)
        assert found(caches[number % 2], [number] * 50) == 50
    closed = [cache.close() for cache in caches]
    assert not all(each.done() for each in closed)
    gate.set()
    for each in closed:
        each.result()
    assert threading.current_thread() not in threads
    assert 0 < on_disk(tmp_path) <= 2 * size


def test_a_passing_read_error_at_the_start_deletes_nothing(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(5, "Input/output error")

    paths = stored(tmp_path, [1], [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(files, "read_header", fail)
        assert stored(tmp_path) == paths
    assert found(open_cache(tmp_path), [1, 2]) == 2
