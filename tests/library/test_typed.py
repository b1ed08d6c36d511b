"""Types and functions in place of JSON schemas, and errors in a program's terms."""

import asyncio
import datetime
import enum
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

import pydantic
import pytest

import warmlm
from warmlm.api.parse.field_table import unknown_fields
from warmlm.library import options, schemas
from warmlm.library.wording import reworded


class Unit(enum.Enum):
    CELSIUS = "C"
    FAHRENHEIT = "F"


class Street(pydantic.BaseModel):
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def is_capitalised(cls, name):
        assert name.istitle()
        return name


class Address(pydantic.BaseModel):
    street: Street


@dataclass
class Place:
    name: str
    founded: datetime.date
    parts: list["Place"] = field(default_factory=list)
    address: Address | None = None


def weather(city: str, unit: Unit = Unit.CELSIUS, days: Annotated[int, "How far ahead"] = 1, *, key: str = ""):
    """Get the weather.

    Args:
        city (str): The city's name,
            in English.
        unit: Of temperature.

    Returns:
        city: Not a parameter.
    """
    return {"city": city, "unit": unit, "days": days, "key": key}


@pytest.fixture(scope="module")
def model(tiny):
    with warmlm.Model(tiny()) as model:
        yield model


@pytest.fixture
def say(model, script):
    return partial(script.say, model._catalog.default.model)


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_type_as_the_format_gives_its_value(model, say):
    say(
        '{"name": "A", "founded": "1040-01-02", "parts": [{"name": "B", "founded": "2000-01-01"}], '
        '"address": {"street": {"name": "High"}}}'
    )
    address = Address(street=Street(name="High"))
    expected = Place("A", datetime.date(1040, 1, 2), [Place("B", datetime.date(2000, 1, 1))], address)
    assert model.chat("Hi", response_format=Place).parsed == expected
    say('{"street": {"name": "High"}}')
    assert asyncio.run(model.achat("Hi", response_format=Address)).parsed == address
    assert model.stream_chat("Hi", response_format=Address).reply().parsed == address
    say("Anything but JSON")
    assert model.chat("Hi", response_format=Literal["yes", "no"]).parsed in ("yes", "no")


def test_a_reply_that_gives_no_value_is_an_error_that_says_why(model, say):
    say('{"name": "low"}')
    for code, limit in (("invalid_reply", 50), ("incomplete_reply", 3)):
        with pytest.raises(warmlm.RequestError) as raised:
            model.chat("Hi", response_format=Street, max_tokens=limit)
        assert raised.value.code == code
    with pytest.raises(warmlm.RequestError, match=r"response_format .* has no JSON schema"):
        model.chat("Hi", response_format=subprocess.Popen)
    with pytest.raises(warmlm.RequestError, match="needs a name"):
        model.chat("Hi", tools=[lambda: 1])


def test_a_function_is_described_by_its_signature_and_its_docstring():
    def sphinx(text, *rest, **more):
        """Say it.

        :param str text: What to say,
            aloud.
        :returns: Nothing.
        """

    tool = schemas.tool_for(partial(weather, key="secret"))["function"]
    described = {name: each["description"] for name, each in tool["parameters"]["properties"].items()}
    assert (tool["name"], tool["description"], tool["parameters"]["required"]) == (
        "weather",
        "Get the weather.",
        ["city"],
    )
    assert described == {"city": "The city's name, in English.", "unit": "Of temperature.", "days": "How far ahead"}
    tool = schemas.tool_for(sphinx)["function"]
    assert tool["description"] == "Say it."
    assert tool["parameters"]["properties"] == {"text": {"description": "What to say, aloud."}}


def test_functions_are_called_with_their_own_types_and_their_results_go_back(model, say):
    async def locate(address: Address):
        return address.street

    tools = [partial(weather, key="secret"), locate]
    say(call_of("weather", city="Oslo", unit="F"))
    messages = [{"role": "user", "content": "Hi"}]
    reply = model.chat(messages, tools=tools)
    (result,) = reply.run_tools(tools)
    assert json.loads(result["content"]) == {"city": "Oslo", "unit": "F", "days": 1, "key": "secret"}
    assert reply.run_tools([])[0]["content"] == "Error: there is no function weather"

    say(call_of("locate", address={"street": {"name": "High"}}))
    reply = model.chat([*messages, reply.message, result], tools=tools, tool_choice=locate)
    assert asyncio.run(reply.arun_tools(tools))[0]["content"] == '{"name":"High"}'
    with pytest.raises(TypeError, match="arun_tools"):
        reply.run_tools(tools)
    with pytest.raises(ValueError, match="key"):
        schemas.bind(tools[0], '{"city": "Oslo", "key": "mine"}')


@pytest.mark.parametrize(
    ("route", "typed"),
    [("chat", options.ChatOptions), ("completions", options.CompleteOptions), ("embeddings", options.EmbedOptions)],
)
def test_every_typed_option_is_one_that_its_route_has(route, typed):
    assert not list(unknown_fields(route, typed.__optional_keys__ - {"system"}))


def test_errors_advise_what_a_program_can_do(model, tiny):
    attempts = {
        "to have it cut, pass truncate=True$": lambda: model.chat("x" * 5000),
        "open the Model with embedding_model$": lambda: model.embed("Hi"),
        "use quantize=4, or raise memory_limit.$": lambda: warmlm.Model(tiny("qwen3_5"), memory_limit="1M"),
        "^max_seq_len is 99999, but": lambda: warmlm.Model(tiny(), max_seq_len=99999),
    }
    for advice, attempt in attempts.items():
        with pytest.raises((warmlm.RequestError, warmlm.StartupError), match=advice):
            attempt()
    kept = "a--draft; `warmlm serve m --quantize 4` makes it"
    assert reworded(f"{kept}; --quantize-effort high insists") == f'{kept}; quantize_effort="high" insists'


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not limit address space")
def test_it_runs_quietly_in_a_container_with_no_home_and_little_address_space(tiny, tmp_path):
    program = """
import pwd, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[2]),) * 2)
pwd.getpwuid = {}.__getitem__
import warmlm
with warmlm.Model(sys.argv[1], quantize=8, quantize_effort="none", threads=2) as model:
    model.chat("Hi", max_tokens=2)
    print([line.split()[1] for line in open("/proc/self/status") if line.startswith("VmPeak")][0])
assert "pydantic" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HOME", "XDG_", "HF_"))}
    command = [sys.executable, "-c", program, tiny(), str(2**32)]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (0, "", [])
    assert int(result.stdout) < 600 * 1024


def test_nothing_is_written_without_a_cache_folder(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for cache_dir, is_written in ((False, False), (None, True)):
        with warmlm.Model(tiny(), quantize=8, quantize_effort="none", cache_dir=cache_dir) as model:
            model.chat("Hi", max_tokens=1)
        assert any(tmp_path.iterdir()) == is_written
    assert "can't keep" not in caplog.text
