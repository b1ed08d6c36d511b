"""Tool calls and guaranteed JSON. A random model is the hardest case for a grammar: it helps with nothing."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.engines import BACKENDS
from support.servers import in_process, joined, user
from support.templates import CALL, FORECAST, SPECIAL, TEMPLATES
from support.tiny import CHATML

from warmlm.inference.engines.decode.cost_model import CostModel

TOOLS = [{"type": "function", "function": {"name": name, "parameters": FORECAST}} for name in ("forecast", "history")]
STRICT = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def calls_in(choice):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in choice["message"].get("tool_calls", [])
    ]


def test_two_calls_stream_as_deltas_that_the_sdk_puts_together(client, script):
    script.say(client.served, "Looking.\n", CALL, "\n", CALL.replace("Oslo", "x" * 150))
    chunks = client.chunks(tools=TOOLS)
    deltas = [
        call for chunk in chunks for call in ChatCompletionChunk.model_validate(chunk).choices[0].delta.tool_calls or []
    ]
    assert [(each.index, bool(each.id), each.function.name) for each in deltas if each.type] == [
        (0, True, "forecast"),
        (1, True, "forecast"),
    ]
    assert (joined(chunks), len(deltas), chunks[-1]["choices"][0]["finish_reason"]) == ("Looking.", 6, "tool_calls")
    with client.openai.chat.completions.stream(model="m", messages=[user("Hi")], tools=TOOLS) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "x" * 150] and calls[
        0
    ].id != calls[1].id


@pytest.mark.parametrize(
    ("options", "reason", "count"),
    [
        ({"max_tokens": 40}, "length", 0),
        ({"parallel_tool_calls": False}, "tool_calls", 1),
        ({"tool_choice": "none"}, "stop", 0),
        ({"stop": ["Oslo"]}, "tool_calls", 2),
    ],
)
def test_how_a_reply_with_calls_ends(client, script, options, reason, count):
    script.say(client.served, CALL, CALL)
    reply = client.chat(tools=TOOLS, **options)
    assert (ChatCompletion.model_validate(reply).choices[0].finish_reason, len(calls_in(reply["choices"][0]))) == (
        reason,
        count,
    )


LIMA = CALL.replace("Oslo", "Lima")


@pytest.mark.parametrize(
    ("choice", "pieces", "cities"),
    [
        ("required", [CALL, "\n", LIMA], ["Oslo", "Lima"]),
        ("required", [CALL, "\n", "It is cold.", LIMA], ["Oslo"]),
        ("required", [CALL, "\n", LIMA, "\n", CALL] * 3, ["Oslo", "Lima"]),
        ("auto", [CALL] * 12, ["Oslo"] * 8),
    ],
)
def test_a_reply_does_not_run_on_in_calls(client, script, choice, pieces, cities):
    script.say(client.served, *pieces)
    (reply,) = client.chat(tools=TOOLS, tool_choice=choice, max_tokens=1500)["choices"]
    assert [arguments["city"] for _, arguments in calls_in(reply)] == cities
    assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)


def test_a_call_and_its_result_keep_the_cache_warm(client, script):
    script.say(client.served, CALL)
    first = client.chat(tools=TOOLS)
    message = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Snow"}
    second = client.chat(tools=TOOLS, messages=[user("Hi"), message, result])
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize("name", ["described", *TEMPLATES])
def test_a_forced_or_strict_call_fits_its_schema_in_every_format(tiny, script, name):
    with in_process(tiny(template=TEMPLATES.get(name, CHATML), special=SPECIAL)) as own:
        if name == "harmony":
            script.say(own.served, "<|channel|>commentary", end="")
        options = {"temperature": 1, "seed": 1, "n": 4}
        required = own.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, **options)["choices"]
        named = own.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "history"}}, **options)[
            "choices"
        ]
        script.say(own.served, own.served.prompter.template.call_format.start or "{", "nonsense")
        strict = own.chat(tools=STRICT, parallel_tool_calls=False, **options)["choices"]
        script.say(own.served, "<|channel|>final<|message|>" * (name == "harmony"), "No need.")
        assert own.chat(tools=STRICT)["choices"][0]["message"]["content"] == "No need."
    for choice in required + named + strict:
        ((_, arguments),) = calls_in(choice)
        jsonschema.validate(arguments, FORECAST)
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert {calls_in(choice)[0][0] for choice in named} == {"history"}


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_schema_holds_in_a_batch_and_under_speculation(tiny, monkeypatch, kernels):
    monkeypatch.setenv("WARMLM_KERNELS", kernels)
    schema = {"type": "array", "items": FORECAST, "minItems": 3, "maxItems": 3}
    with in_process(tiny()) as own:
        replies = []
        for longest in (0, 4):
            monkeypatch.setattr(
                CostModel,
                "draft_lengths",
                lambda _, chances, cost, longest=longest: [min(len(each), longest) for each in chances],
            )
            replies.append(own.chat(response_format=as_format(schema), n=4, temperature=1, seed=3))
    assert replies[0]["choices"] == replies[1]["choices"] and replies[1]["timings"]["accepted"] > 0
    for choice in replies[1]["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
        assert choice["finish_reason"] == "stop"


def test_the_sdk_parses_into_its_own_model(client):
    class Trip(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]
        booked: bool

    assert isinstance(
        client.openai.chat.completions.parse(model="m", messages=[user("Hi")], response_format=Trip)
        .choices[0]
        .message.parsed,
        Trip,
    )
    assert isinstance(client.openai.responses.parse(model="m", input="Hi", text_format=Trip).output_parsed, Trip)


def test_blank_space_cannot_run_away(client):
    blanks = {
        str(token): 100
        for text in (" ", "\n", "\t", "\r", "\n\n")
        for token in client.post("/tokenize", prompt=text)["tokens"]
    }
    assert (
        client.chat(response_format=as_format(FORECAST), logit_bias=blanks, max_tokens=40)["choices"][0][
            "finish_reason"
        ]
        == "stop"
    )


def test_json_object_and_json_that_a_stop_string_cuts(client, script):
    script.say(client.served, '{"a": "b"} and more')
    ask = {"response_format": {"type": "json_object"}}
    assert client.chat(**ask)["choices"][0]["message"]["content"] == '{"a": "b"}'
    assert client.chat(**ask, stop="b")["choices"][0]["finish_reason"] == "length"


def test_the_grammar_starts_after_the_thinking(thinker, script):
    script.say(thinker.served, "free text</think>\n\n", "not JSON")
    message = thinker.chat(response_format=as_format(FORECAST))["choices"][0]["message"]
    jsonschema.validate(json.loads(message["content"]), FORECAST)
    assert message["reasoning_content"] == "free text"


def test_the_grammar_covers_a_message_that_is_continued(client):
    begun = {"role": "assistant", "content": '{"city": "Li'}
    rest = client.chat(messages=[user("Hi"), begun], response_format=as_format(FORECAST))["choices"][0]["message"][
        "content"
    ]
    assert json.loads(begun["content"] + rest)["city"] == "Lima"
    assert (
        client.chat(400, messages=[user("Hi"), {**begun, "content": "no"}], response_format=as_format(FORECAST))[
            "error"
        ]["param"]
        == "messages"
    )


@pytest.mark.parametrize("more", [{}, {"x-guidance": {"lenient": True}}])
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(client, more):
    schema = {"type": "object", "properties": {"a": {"type": "array", "contains": {"type": "string"}}}, **more}
    tool = {"type": "function", "function": {"name": "odd", "parameters": schema, "strict": True}}
    for body in ({"response_format": as_format(schema)}, {"tools": [*STRICT, tool]}):
        error = client.chat(400, stream=True, **body)["error"]
        assert error["param"] in body and "contains" in error["message"]
