"""The store of responses, threads and tool calls stays within its limit."""

import json
import tracemalloc

from warmlm.api.pipeline.lazy_json import LazyList
from warmlm.api.pipeline.recall import RecordStore
from warmlm.models.fit import stored_bytes


def test_the_least_recently_used_is_dropped_and_what_could_never_fit_is_skipped():
    store = RecordStore(max_bytes=35_000)
    for name in "abc":
        store.put("call", name, name * 10_000)
    store.get("call", "a")
    store.put("thread", "d", "d" * 10_000)
    store.put("call", "huge", "x" * 20_000, "x" * 20_000)
    assert [name for name in (*"abcd", "huge") if store.get("call", name)] == ["a", "c"]
    assert json.loads(store.get("thread", "d")[0]) == "d" * 10_000


def test_the_limit_holds_for_the_memory_that_python_really_takes():
    store = RecordStore(max_bytes=2**18)
    tracemalloc.start()
    for index in range(3000):
        store.put("response", f"resp_{index:024d}", {"tools": [{"type": "string"}] * (index % 5)}, [])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert store.max_bytes // 2 < held <= store.max_bytes


def test_a_value_past_the_limit_is_not_serialised_to_its_end():
    rendered = []
    RecordStore(max_bytes=1000).put("response", "a", LazyList(range(10**6), rendered.append))
    assert len(rendered) < 1000


def test_the_limit_follows_the_memory_limit():
    assert [stored_bytes(limit) for limit in (2**29, 2**36)] == [2**24, 2**26]
