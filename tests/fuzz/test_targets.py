"""The fuzzer's seeds, and what it has found, without the fuzzer."""

import pytest
from fuzz.seeds import lines_of
from fuzz.targets import TARGETS

FOUND = {
    "validators": [
        b'{"route": "responses", "input": "a", "metadata": {"a": 1e999}}',
        lines_of(
            {"messages": [{"role": "assistant", "content": "\ud800"}], "response_format": {"type": "json_object"}}
        ),
    ],
    "bridge": [
        lines_of({"method": method, "params": {"model": "a", name: path}})
        for method, name in (("load", "adapter_path"), ("configure_cache", "cache_dir"))
        for path in ("~nobody-at-all/a", "a\0", "\ud800")
    ],
}


@pytest.mark.parametrize("name", TARGETS)
def test_no_seed_or_finding_gives_an_unforeseen_error(name, tmp_path):
    with TARGETS[name](tmp_path) as target:
        for data in (*target.seeds, *FOUND.get(name, ())):
            target(data)
