"""Responses and Messages, through their makers' own clients."""

import json

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.servers import user
from support.templates import CALL, FORECAST

from warmlm.api.pipeline import service

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FUNCTION = {"type": "function", "name": "forecast", "description": "Weather", "parameters": FORECAST}
CLAUDE_TOOL = {
    "name": "forecast",
    "description": "Weather",
    "input_schema": FORECAST,
    "cache_control": {"type": "ephemeral"},
}
ARGUMENTS = {"city": "Oslo", "days": 3}
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
MESSAGE_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


def test_responses_events_are_whole_and_in_order(thinker, script):
    script.say(thinker.served, "hm</think>Ok", CALL)
    events = thinker.events(RESPONSES, input="Hi", tools=[FUNCTION])
    assert [RESPONSE_EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    final = Response.model_validate(events[-1]["response"])
    assert [item.type for item in final.output] == ["reasoning", "message", "function_call"]
    assert (final.output[0].content[0].text, final.output_text, json.loads(final.output[2].arguments)) == (
        "hm",
        "Ok",
        ARGUMENTS,
    )
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == events[-1][
        "response"
    ]["output"]
    assert (
        events[0]["response"]["output"],
        events[-1]["type"],
        final.usage.output_tokens_details.reasoning_tokens > 0,
    ) == ([], "response.completed", True)
    with thinker.openai.responses.stream(model="m", input="Hi", tools=[FUNCTION]) as stream:
        assert stream.get_final_response().output_text == "Ok"


def test_a_response_that_is_cut_off_is_incomplete(client, script):
    script.say(client.served, "a long reply")
    last = client.events(RESPONSES, input="Hi", max_output_tokens=3)[-1]
    response = RESPONSE_EVENT.validate_python(last).response
    assert (last["type"], response.incomplete_details.reason, response.output[0].status) == (
        "response.incomplete",
        "max_output_tokens",
        "incomplete",
    )


def test_previous_response_id_and_item_references(client, script):
    script.say(client.served, "Ok")
    create = client.openai.responses.create
    first = create(model="m", input="One", instructions="Dropped next turn")
    forms = [
        {"previous_response_id": first.id, "input": "Two"},
        {"input": [user("One"), *first.output, user("Two")]},
        {"input": [user("One"), {"type": "item_reference", "id": first.output[0].id}, user("Two")]},
    ]
    usages = [create(model="m", store=False, **form).usage for form in forms]
    assert {usage.input_tokens for usage in usages} == {
        usage.input_tokens_details.cached_tokens + 1 for usage in usages[1:]
    }
    assert client.openai.responses.retrieve(first.id).output_text == "Ok"
    client.openai.responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="not stored here"):
        create(model="m", **forms[0])


def test_what_codex_needs(client, script):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "mcp__w__", "description": "", "tools": [FUNCTION]},
    ]
    script.say(
        client.served,
        CALL.replace("forecast", "mcp__w__forecast"),
        '<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>',
    )
    events = client.events(
        RESPONSES, input=[{"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]}], tools=tools
    )
    named, custom = [
        event.item for event in map(RESPONSE_EVENT.validate_python, events) if event.type == "response.output_item.done"
    ]
    assert (named.namespace, named.name, custom.type, custom.input) == (
        "mcp__w__",
        "forecast",
        "custom_tool_call",
        "a\nb",
    )
    outputs = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"} for call in (named, custom)]
    assert (
        client.post(RESPONSES, previous_response_id=events[-1]["response"]["id"], input=outputs, tools=tools)["status"]
        == "completed"
    )
    failed = client.events(RESPONSES, input="x" * 5000)[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert client.send("GET", RESPONSES, headers={"Upgrade": "websocket", "Connection": "Upgrade"}).status == 426


def test_messages_stream_thinking_text_and_a_call(thinker, script):
    script.say(thinker.served, "hm</think>Ok", CALL)
    ask = {
        "model": "claude",
        "max_tokens": 200,
        "messages": [user("Hi")],
        "tools": [CLAUDE_TOOL, {"type": "web_search_20250305", "name": "web_search"}],
    }
    kinds = [MESSAGE_EVENT.validate_python(event).type for event in thinker.events(MESSAGES, **ask)]
    assert (kinds[0], kinds[-2:], kinds.count("content_block_stop")) == (
        "message_start",
        ["message_delta", "message_stop"],
        3,
    )
    with thinker.anthropic.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, anthropic.types.Message.model_validate(thinker.post(MESSAGES, **ask))):
        thinking, text, call = message.content
        assert (thinking.thinking, thinking.signature, text.text, call.input, message.stop_reason) == (
            "hm",
            "",
            "Ok",
            ARGUMENTS,
            "tool_use",
        )
        usage = message.usage
        assert (usage.input_tokens, usage.input_tokens + usage.cache_read_input_tokens) == (
            1,
            thinker.post(MESSAGES + "/count_tokens", **ask)["input_tokens"],
        )


def test_a_thinking_budget_closes_the_block(thinker, script):
    script.say(thinker.served, "xyzx", "overrun", "Yes")  # the seven tokens of the closing marker take its place
    thinking, text = thinker.post(
        MESSAGES, messages=[user("Hi")], max_tokens=99, thinking={"type": "enabled", "budget_tokens": 4}
    )["content"]
    assert (thinking["thinking"], text["text"]) == ("xyzx", "Yes")


def test_messages_stop_sequences_schemas_and_forced_tools(client, script):
    ask = {"messages": [user("Hi")], "max_tokens": 200}
    jsonschema.validate(
        json.loads(
            client.post(MESSAGES, **ask, output_config={"format": {"type": "json_schema", "schema": FORECAST}})[
                "content"
            ][0]["text"]
        ),
        FORECAST,
    )
    (call,) = client.post(MESSAGES, **ask, tools=[CLAUDE_TOOL], tool_choice={"type": "tool", "name": "forecast"})[
        "content"
    ]
    jsonschema.validate(call["input"], FORECAST)
    script.say(client.served, "one two")
    reply = client.post(MESSAGES, **ask, stop_sequences=[" t"])
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == ("one", "stop_sequence", " t")


def test_messages_errors_have_anthropics_shape_and_counting_has_no_limit(client):
    long = {"model": "claude", "messages": [user("x" * 5000)]}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        client.anthropic.messages.create(max_tokens=1, **long)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert client.anthropic.messages.count_tokens(**long).input_tokens == 5019


def test_each_dialect_has_its_own_heartbeat(client, script, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_SECONDS", 0.02)
    script.delay = 0.2
    assert client.events(MESSAGES, messages=[user("Hi")], max_tokens=1)[1] == {"type": "ping"}
    assert client.events(RESPONSES, input="Hi", max_output_tokens=1)[2]["type"] == "response.in_progress"


def test_one_conversation_is_one_prompt_in_every_dialect(client):
    arguments, shot = json.dumps(ARGUMENTS), {"type": "image", "source": {}}
    result = "Snow\n\n[image omitted: this model reads only text]"
    total = client.chat(
        max_tokens=1,
        tools=[{"type": "function", "function": FUNCTION}],
        messages=[
            {"role": "system", "content": "Help."},
            user("Weather?"),
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"id": "a", "function": {"name": "forecast", "arguments": arguments}}],
            },
            {"role": "tool", "tool_call_id": "a", "content": result},
            {"role": "system", "content": "Be brief."},
        ],
    )["usage"]["prompt_tokens"]
    items = [
        user("Weather?"),
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "b", "name": "forecast", "arguments": arguments},
        {"type": "function_call_output", "call_id": "b", "output": result},
        {"role": "developer", "content": "Be brief."},
    ]
    usage = client.post(RESPONSES, max_output_tokens=1, tools=[FUNCTION], instructions="Help.", input=items)["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (total, total - 1)
    usage = client.post(
        MESSAGES + "?beta=true",
        max_tokens=1,
        tools=[CLAUDE_TOOL],
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {"type": "text", "text": "Help.", "cache_control": {}},
        ],
        messages=[
            user("Weather?"),
            {
                "role": "assistant",
                "content": [
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "c", "name": "forecast", "input": ARGUMENTS},
                ],
            },
            user([{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Snow"}, shot]}]),
            {"role": "system", "content": "Be brief."},
        ],
    )["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, total - 1)
