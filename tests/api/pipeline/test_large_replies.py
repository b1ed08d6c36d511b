"""Replies with many log-probabilities stay within a bound on memory, and are encoded piece by piece."""

import asyncio
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.servers import CHAT, user

from warmlm.api.pipeline import service
from warmlm.api.pipeline.inbox import Inbox
from warmlm.api.pipeline.lazy_json import LazyList, encode_json
from warmlm.inference.events import Failure, Logprob, Text

TOP = tuple((token, -token / 3) for token in range(20))
TOKEN = Text(0, "a", (Logprob(1, -0.5, TOP),))
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=8,
)


def with_lazy_lists(value):
    if isinstance(value, dict):
        return {name: with_lazy_lists(member) for name, member in value.items()}
    if not isinstance(value, list):
        return value
    return [with_lazy_lists(member) for member in value] if len(value) == 2 else LazyList(value, copy.copy)


@given(JSON_VALUES)
def test_lazy_lists_encode_as_lists(value):
    assert json.loads(encode_json(with_lazy_lists(value))) == value


def test_a_long_reply_is_sent_in_chunks_and_is_the_same_json(client, monkeypatch):
    body = {"messages": [user("Hi")], "n": 2, "logprobs": True, "top_logprobs": 20, "max_tokens": 4, "seed": 1}
    client.send("POST", CHAT, body)  # so that both replies below start from the cache
    short = client.send("POST", CHAT, body)
    monkeypatch.setattr(service, "_REPLY_CHUNK_BYTES", 500)
    long = client.send("POST", CHAT, body)
    assert "Content-Length" in short.headers and long.headers["Transfer-Encoding"] == "chunked"
    assert json.loads(long.data)["choices"] == json.loads(short.data)["choices"]


@pytest.mark.parametrize(("is_read", "fails"), [(False, True), (True, False)])
def test_only_events_that_wait_for_the_client_count_against_the_limit(is_read, fails):
    async def run():
        inbox = Inbox(max_bytes=10_000, streams=True)
        events = []
        for _ in range(100):
            inbox.put(TOKEN)
            events += inbox.take() if is_read else []
        return events + inbox.take()

    events = asyncio.run(run())
    assert tuple(events[0].logprobs[0].top) == TOP
    if fails:
        assert isinstance(events[-1], Failure) and len(events) < 20
        assert events[-1].error.status == 413 and "limit of 10000 bytes" in str(events[-1].error)
    else:
        assert len(events) == 100
