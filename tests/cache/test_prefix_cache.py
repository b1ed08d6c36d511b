import cProfile
import os
import random
import shutil
import threading
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from support.caches import IDENTITY, WIDTH, found, keep, open_cache, rows_of, stored

from warmlm.cache import disk as disk_module
from warmlm.cache import files, folder, prefix_cache
from warmlm.cache.tree import shared_length

SAMPLE = Path(__file__).parent.parent / "data/cache-format-2"


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=14)


@given(st.lists(TOKENS, max_size=20), TOKENS)
def test_the_longest_shared_prefix_is_found_and_held_once(conversations, wanted):
    cache = open_cache()
    for tokens in conversations:
        keep(cache, tokens)
    cache.memory.check()
    assert found(cache, wanted) == max((len(os.path.commonprefix([each, wanted])) for each in conversations), default=0)  # noqa: RUF071
    prefixes = {tuple(tokens[: end + 1]) for tokens in conversations for end in range(len(tokens))}
    assert sum(len(node.segment.rows) for node in cache.memory) == len(prefixes)


@given(st.integers(0, 200), st.integers(0, 70), st.integers(0, 70))
def test_shared_length(same, a, b):
    assert shared_length([7] * same + [1] * a, [7] * same + [2] * b) == same


@given(
    steps=st.lists(st.tuples(st.sampled_from(["keep", "snapshot", "find", "restart"]), TOKENS), max_size=25),
    memory=st.integers(0, 8000),
    disk=st.integers(0, 6000),
    snapshots=st.booleans(),
)
def test_any_history_stays_right_and_within_its_budgets(tmp_path_factory, steps, memory, disk, snapshots):
    root = tmp_path_factory.mktemp("kv")
    cache = open_cache(root, memory, disk, snapshots)
    for action, tokens in steps:
        if action == "restart":
            cache.close().result()
            cache = open_cache(root, memory, disk, snapshots)
        elif action != "find":
            keep(cache, tokens, snapshots and action == "snapshot")
        found(cache, tokens)
        cache.disk.flushed().result()
        cache.memory.check()
        cache.disk.tree.check()
        assert sum(file.stat().st_size for file in root.glob("*/*")) == cache.disk.tree.nbytes <= disk
        assert cache.memory.nbytes <= memory + 512  # one split, of a path that is in use
    cache.close().result()


def test_the_least_recently_used_goes_first_but_never_what_is_running():
    a, b, c, d = ([first] * 20 for first in range(4))
    cache = open_cache(memory=4500)
    for tokens in (a, b, c):
        keep(cache, tokens)
    found(cache, b)
    cache.pinned = lambda: [a]
    keep(cache, d)
    assert [found(cache, tokens) for tokens in (a, b, c, d)] == [20, 20, 0, 20]
    keep(cache, [9] * 2000)
    assert found(cache, a) == 20


def test_a_path_keeps_its_first_and_latest_snapshots_and_those_that_branches_need():
    cache, tokens = open_cache(snapshots=True), list(range(100))
    for end in range(5, 101, 5):
        keep(cache, tokens[:end], snapshot=True)
        if end == 30:
            keep(cache, [*tokens[:22], 999], snapshot=True)
    assert [node.start for node in cache.memory.match(tokens).snapshots()] == [5, 20, 75, 80, 85, 90, 95, 100]
    assert found(cache, [*tokens[:22], 998]) == 20


def test_each_turn_writes_only_its_own_tokens_even_across_restarts(tmp_path):
    tokens = random.Random(0).choices(range(1000), k=1000)
    for end in range(100, 1001, 100):
        paths = stored(tmp_path, tokens[: end - 50], tokens[:end])
    assert sum(len(files.read_header(path).tokens) for path in paths) == 1000
    assert found(open_cache(tmp_path), [*tokens[:777], 5000]) == 777


def test_files_are_private_safetensors(tmp_path):
    (path,) = stored(tmp_path / "new", [4, 5, 6])
    with safe_open(path, "numpy") as file:
        assert (file.get_tensor("tokens").tolist(), file.metadata()["format"]) == ([4, 5, 6], "2")
        assert np.array_equal(file.get_tensor("kv"), rows_of([4, 5, 6]))
    assert [each.stat().st_mode & 0o777 for each in (path, path.parent, path.parent.parent)] == [0o600, 0o700, 0o700]


def test_the_stored_sample_opens_whole(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "kv")
    cache = open_cache(tmp_path / "kv", snapshots=True)
    assert [found(cache, tokens) for tokens in ([1, 2, 3, 4, 5, 6], [1, 2, 9, 9])] == [6, 4]


@given(place=st.integers(0, 10**6), flip=st.integers(0, 255))
def test_a_cut_or_altered_file_costs_a_miss_and_is_written_again(tmp_path_factory, place, flip):
    root, tokens = tmp_path_factory.mktemp("kv"), list(range(30))
    path = stored(root, tokens[:10], tokens[:20], tokens)[1]
    data = bytearray(path.read_bytes())
    data[place % len(data)] ^= flip
    path.write_bytes(data if flip else data[: place % len(data)])
    cache = open_cache(root)
    assert found(cache, tokens) in (10, 30)  # 30 if only a label was hit
    keep(cache, tokens)
    cache.close().result()
    assert found(open_cache(root), tokens) == 30


def test_a_file_from_another_place_is_not_served(tmp_path):
    paths = stored(tmp_path, [1], [2], [1, 7], [2, 7])
    cache = open_cache(tmp_path)
    shutil.copy(paths[2], paths[3])
    assert sorted([found(cache, [1, 7]), found(cache, [2, 7])]) == [1, 2]


def test_two_servers_on_one_folder(tmp_path):
    a, b, tokens = open_cache(tmp_path, memory=0), open_cache(tmp_path, memory=0), list(range(40))
    for cache, end in ((a, 10), (b, 25), (a, 30), (b, 40)):
        keep(cache, tokens[:end])
        cache.disk.flushed().result()
    assert found(open_cache(tmp_path), tokens) == 40
    folder.clear(tmp_path)
    assert (found(a, tokens), found(b, tokens)) == (0, 0)


@pytest.mark.parametrize("number", [28, 30])  # a full disk, and a read-only one
def test_a_disk_that_fails_warns_once_and_is_used_again_when_it_recovers(tmp_path, monkeypatch, caplog, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    cache = open_cache(tmp_path)
    monkeypatch.setattr(disk_module, "RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        for tokens in ([1, 2], [1, 2, 3]):
            keep(cache, tokens)
            cache.disk.flushed().result()
    assert (found(cache, [1, 2, 3]), len(caplog.records), list(tmp_path.glob("*/*"))) == (3, 1, [])
    keep(cache, [1, 2, 3, 4])
    cache.close().result()
    assert found(open_cache(tmp_path), [1, 2, 3, 4]) == 4


def test_a_slow_disk_never_blocks_and_a_clean_stop_writes_what_was_dropped(tmp_path, monkeypatch):
    gate, write, tokens = threading.Event(), files.write, list(range(200))
    monkeypatch.setattr(files, "write", lambda *arguments: (gate.wait(), write(*arguments)))
    monkeypatch.setattr(prefix_cache, "_SEGMENT_BYTES", 16 * WIDTH)
    cache = open_cache(tmp_path)
    cache.disk.queue_bytes = 20 * WIDTH
    keep(cache, tokens)
    assert cache.disk.tree.match(tokens).length == 16
    flushed = cache.close()
    assert not flushed.done()
    gate.set()
    flushed.result()
    assert found(open_cache(tmp_path), tokens) == 200


def test_clear_takes_only_our_files(tmp_path):
    (path,) = stored(tmp_path, [1, 2, 3])
    others = [tmp_path / "model.safetensors", path.parent / "notes.txt"]
    for other in others:
        other.touch()
    (summary,) = folder.summarise(tmp_path)
    assert summary.origin == IDENTITY.origin
    assert (summary.model, summary.tokens, summary.nbytes) == ("test", 3, folder.clear(tmp_path))
    assert [each.exists() for each in (path, *others)] == [False, True, True]


def test_reading_the_index_takes_work_in_proportion_to_the_files(tmp_path):
    def calls_to_open(turns):
        root, tokens = tmp_path / str(turns), [index * index % 251 for index in range(2 * turns)]
        cache = open_cache(root)
        for end in range(2, len(tokens) + 1, 2):
            cache.keep(tokens[:end], lambda start, end: np.zeros((end - start, WIDTH), np.uint8))
        cache.close().result()
        with cProfile.Profile() as profile:
            cache = open_cache(root)
        assert cache.resumable(tokens) == len(tokens)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_to_open(200) < 11 * calls_to_open(20)


def test_the_order_of_eviction_survives_a_restart(tmp_path):
    paths = stored(tmp_path, [1], [1, 2], [1, 3], [4])
    times = {(1,): 10, (2,): 40, (3,): 20, (4,): 30}
    for path in paths:
        os.utime(path, (times[tuple(files.read_header(path).tokens)],) * 2)
    assert [node.tokens for node in open_cache(tmp_path).disk.tree] == [[3], [4], [2], [1]]


WINDOW = 6


@settings(max_examples=40)
@given(
    steps=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 7), st.booleans()), max_size=20),
    memory=st.integers(0, 20_000),
    disk=st.integers(0, 15_000),
)
def test_snapshots_that_share_a_window_always_add_up_to_the_whole(tmp_path_factory, steps, memory, disk):
    def reopened():
        cache = open_cache(root, memory, disk, snapshots=True)
        cache.window = WINDOW
        return cache

    root, tokens = tmp_path_factory.mktemp("kv"), []
    cache = reopened()
    for number, (cut, added, restart) in enumerate(steps):
        tokens = tokens[: len(tokens) - cut * (cut < len(tokens))] + [number % 2] * added
        rows = rows_of(tokens)
        keep(cache, tokens)
        cache.keep_snapshot(tokens, lambda since, rows=rows: rows[max(since, len(rows) - WINDOW + 1) :].reshape(1, -1))
        if restart:
            cache.close().result()
            cache = reopened()
        hit = cache.find(tokens, lambda: None)
        wait(hit.reads)
        window = b"".join(part.tobytes() for part in hit.parts()[::-1][: len(hit.snapshots)][::-1])
        assert window.endswith(rows[max(0, hit.length - WINDOW + 1) : hit.length].tobytes())
        assert hit.length == len(tokens) or len(steps) > 3 or disk < 10_000
    cache.close().result()
