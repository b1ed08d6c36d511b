"""The features that only the Responses API has."""

from unittest import mock

import pytest
from openai.types.responses import ResponseItemList
from support.servers import in_process, user

from warmlm.api.pipeline import service

RESPONSES = "/v1/responses"


def test_input_tokens_are_counted_even_past_the_context(client):
    ask = {"model": "m", "instructions": "Help.", "input": "Hi"}
    count = client.openai.responses.input_tokens.count
    assert count(**ask).input_tokens == client.post(RESPONSES, max_output_tokens=1, **ask)["usage"]["input_tokens"]
    assert count(model="m", input="x" * 5000).input_tokens == 5019


def test_input_items_are_listed_in_pages_and_include_earlier_turns(client, script):
    script.say(client.served, "Ok")
    first = client.post(RESPONSES, input="One")
    second = client.post(RESPONSES, previous_response_id=first["id"], input=[user("Two")])
    items = client.openai.responses.input_items.list(second["id"], order="asc", limit=2)
    assert items.has_more and [item.content[0].text for item in items] == ["One", "Ok", "Two"]
    path = f"{RESPONSES}/{second['id']}/input_items"
    assert ResponseItemList.model_validate(client.get(path)).data[0].content[0].text == "Two"
    for query in ("limit=0", "limit=ten", "order=up", "after=nothing"):
        assert client.get(f"{path}?{query}")["error"]["param"] == query.partition("=")[0]
    assert client.send("GET", f"{RESPONSES}/resp_1/input_items").status == 404


@pytest.mark.parametrize("warming", [{"prompt_cache_options": {"prewarm": True}}, {"generate": False}])
def test_a_request_can_only_warm_the_cache(client, warming):
    reply = client.post(RESPONSES, input=str(warming), **warming)
    assert (reply["status"], reply["output"]) == ("completed", [])
    usage = client.post(RESPONSES, input=str(warming), max_output_tokens=1)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] - 1


def test_a_configuration_update_sets_the_effort_and_the_format(thinker, submitted):
    update = {
        "type": "configuration_update",
        "reasoning": {"effort": "none"},
        "text": {"format": {"type": "json_object"}},
    }
    thinker.post(RESPONSES, input=[update, user("Hi")], reasoning={"effort": "high"}, max_output_tokens=1)
    assert not submitted.text.endswith("<think>\n") and submitted[-1].constraint


@pytest.fixture(scope="module")
def small_store(tiny):
    """Gives a server that stores 20,000 bytes."""
    with mock.patch.object(service, "stored_bytes", return_value=20_000), in_process(tiny()) as client:
        yield client


def test_references_cannot_multiply_a_stored_item_without_limit(small_store, script):
    script.say(small_store.served, "Ok")
    (item,) = small_store.post(RESPONSES, input="One")["output"]
    assert "20000 bytes" in small_store.post(RESPONSES, 400, input=[{"id": item["id"]}] * 200)["error"]["message"]


def test_the_oldest_responses_make_room_for_new_ones(small_store):
    ask = {"input": "Hi", "max_output_tokens": 1, "metadata": {"note": "x" * 6000}}
    ids = [small_store.post(RESPONSES, **ask)["id"] for _ in range(3)]
    assert [small_store.send("GET", f"{RESPONSES}/{name}").status for name in ids] == [404, 200, 200]


def test_logprobs_are_in_the_stream_the_reply_and_the_store(client, script):
    script.say(client.served, "Ok")
    events = client.events(RESPONSES, input="Hi", top_logprobs=2)
    response = events[-1]["response"]
    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in logprobs] == [("O", 2), ("k", 2)]
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for delta in deltas for entry in delta["logprobs"]] == logprobs
    assert client.get(f"{RESPONSES}/{response['id']}") == response
