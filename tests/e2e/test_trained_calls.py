"""Tool calls as trained models write them, through the real client. `.ci/fetch_models.py` downloads the models."""

import json
import os

import pytest
from support.engines import needs_kernels
from support.servers import in_process, user

from warmlm.models.store.hub import cached_repo
from warmlm.settings import DEFAULT_MODEL

pytestmark = needs_kernels

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def weather(**options):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the weather", "parameters": city, **options}
    return [{"type": "function", "function": function}]


def serving(model):
    if not (cached_repo(model).find_folder() or os.environ.get("CI")):
        pytest.skip(f"{model} is not downloaded")
    return in_process(model)


def ask(client, messages, **options):
    options = {"tools": weather(), "temperature": 0, "max_tokens": 150, **options}
    (choice,) = client.openai.chat.completions.create(model="any", messages=messages, **options).choices
    return choice


def cities_in(choice):
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    return [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls]


def test_granite_calls_with_another_familys_marker():
    with serving(GRANITE) as client:
        for tools in (weather(), weather(strict=True)):
            assert cities_in(ask(client, [user("What is the weather in Oslo?")], tools=tools)) == ["Oslo"]
        question = user("What is the weather in Oslo, and in Lima?")
        both = ask(client, [question])
        assert cities_in(both) == ["Oslo", "Lima"]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": weather}
            for call, weather in zip(both.message.tool_calls, ["Snow, -5 C", "Sun, 25 C"], strict=True)
        ]
        in_order, reversed_ = (
            ask(client, [question, both.message, *each]).message for each in (results, results[::-1])
        )
        assert "-5" in in_order.content and reversed_.content == in_order.content


def test_the_default_model_stops_after_the_calls_that_it_was_made_to_make():
    with serving(DEFAULT_MODEL) as client:
        assert cities_in(ask(client, [user("What's the weather in Oslo?")], tool_choice="required")) == ["Oslo"]
        question = user("Get the weather for Oslo, then get the weather for Lima.")
        assert cities_in(ask(client, [question], tool_choice="required")) == ["Oslo", "Lima"]
