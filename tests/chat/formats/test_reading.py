"""Whatever a format writes is read back, and what a model gets slightly wrong is recovered."""

import json
import random

import pytest
from support.replies import FORMATS, form_for, split

from warmlm.chat.formats.description import TaggedArguments, pieces
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.messages import Tool, ToolCall

TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
TEXTS = [
    "    if x:\n        y()\n",
    "3.10",
    "007",
    "null",
    "true",
    "",
    " ",
    "\n",
    "a\\n\"b'",
    "é🙂",
    "{",
    "[1]",
    "x, y=2)",
]
OTHERS = [0, -14, 98765432109876543211, 0.5, True, False, [1, 2], ["a, b", "c"], {"a-b": {"n": 0.5}, "c": [{"d": "e"}]}]


def schema_of(value):
    schema = {"type": TYPES[type(value)]}
    if isinstance(value, dict):
        schema["properties"] = {key: schema_of(member) for key, member in value.items()}
    if isinstance(value, list):
        schema["items"] = schema_of(value[0])
    return schema


def own_markup(form):
    """Returns texts that quote each of the format's markers."""
    markers = [piece.strip() for text in form.markup for piece in pieces(text) if not piece.startswith("$")]
    return [f"Write `{marker}` here." for marker in markers if len(marker) > 3]


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_format_writes_is_read_back_for_every_split(name):
    chance = random.Random(name)
    form = FORMATS[name]
    values = [*TEXTS, *OTHERS, *own_markup(form)]
    chance.shuffle(values)
    for start in range(0, len(values), 4):
        arguments = dict(zip(["path", "max-depth", "sort.by", "a:b/c"], values[start : start + 4], strict=False))
        calls = [ToolCall("c1", "mcp:files.read-all/v2", arguments), ToolCall("c2", "clock", {})]
        tools = tuple(Tool(call.name, "", schema_of(call.arguments)) for call in calls)
        reply = form_for(name, tools=tools)
        text = write_calls(form, calls)
        cuts = [chance.randrange(len(text)) for _ in range(12)]
        for each in ((), cuts, range(len(text)) if start == 0 else cuts[:2]):
            read = [(part.name, part.arguments) for part in split(reply, text, each)]
            # As JSON, so that 1, 1.0 and true differ.
            assert json.dumps(read, sort_keys=True) == json.dumps(
                [(c.name, c.arguments) for c in calls], sort_keys=True
            )


@pytest.mark.parametrize(
    "name", [name for name, form in FORMATS.items() if isinstance(form.arguments, TaggedArguments)]
)
def test_a_value_may_hold_a_whole_call_in_its_own_format(name):
    inner = write_calls(FORMATS[name], [ToolCall("", "g", {"x": "1"})])
    call = ToolCall("", "f", {"s": f"For example:\n{inner}\nand so on", "n": 2})
    assert split(form_for(name), write_calls(FORMATS[name], [call])) == [call]


def f(**arguments):
    return ToolCall("", "f", arguments)


def hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def coder(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("hermes", hermes('{"n": 7.0}') + "\n" + hermes('{"n": "8"}'), [f(n=7), f(n=8)]),
        ("hermes", hermes('{"s": 3.10}'), [f(s="3.10")]),
        ("hermes", hermes('{"n": 1,}'), [f(n=1)]),
        ("hermes", hermes('{"n": 1}}'), [f(n=1)]),
        ("hermes", hermes('{"n": 1'), [f(n=1)]),
        ("hermes", hermes("{'s': 'it\\'s', n: None}"), [f(s="it's", n=None)]),
        ("hermes", hermes('{"s": "\\d+\\n"}'), [f(s="\\d+\n")]),
        ("hermes", hermes('"{\\"n\\": 1}"'), [f(n=1)]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}', [f(n=1)]),
        ("hermes", '<tool_call>{"name": "f"}<tool_call>{"arguments": {"n": 1}, "name": "f"}', [f(), f(n=1)]),
        ("hermes", '<tool_call>{"name": "f", "n": 1}</tool_call>', [f(n=1)]),
        ("hermes", '<tool_call>```json\n{"function": {"name": "f"}}\n```</tool_call>', [f()]),
        ("hermes", '<tool_call>[{"name": "f", "arguments": {}}, {"name": "f"}]</tool_call>', [f(), f()]),
        ("generic", '{"name": "f", "arguments": {"n": 2}}', [f(n=2)]),
        ("llama3", '{"name": "f", "parameters": {"n": 2}}; {"name": "f"}', [f(n=2), f()]),
        ("mistral", 'a[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[CALL_ID]abc[ARGS]{}', ["a", f(n=1), f()]),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}}]', [f(n=1)]),
        ("qwen3_coder", hermes('{"n": 1}'), [f(n=1)]),
        ("qwen3_coder", coder('{"n": 1}'), [f(n=1)]),
        ("qwen3_coder", coder("<parameter=s>a</parameter>"), [f(s="a")]),
        ("qwen3_coder", coder("<parameter=s>\na\n"), [f(s="a")]),
        ("qwen3_coder", "So:\n<function=f>\n</function>\n</tool_call>", ["So:", f()]),
        ("kimi_k2", "<|tool_call_begin|>f:0<|tool_call_argument_begin|>{}<|tool_call_end|>", [f()]),
        ("lfm2", "<|tool_call_start|>[f(s='it's (so), yes', n=1)]<|tool_call_end|>", [f(s="it's (so), yes", n=1)]),
        ("gemma4", '<|tool_call>call:f{s:"a",n:1}<tool_call|>', [f(s="a", n=1)]),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"s": "<|end|>"}', [f(s="<|end|>")]),
        ("harmony", "<|channel|>analysis to=functions.f<|message|>", [f()]),
    ],
)
def test_a_call_with_one_reading_is_recovered(name, text, parts):
    assert split(form_for(name), text) == split(form_for(name), text, range(len(text))) == parts


def test_a_required_argument_is_taken_out_of_a_value_that_lacks_its_closer():
    tool = Tool("f", "", {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}, "required": ["n"]})
    text = coder("<parameter=s>\na\n<parameter=n>\n2\n</parameter>\n")
    assert split(form_for("qwen3_coder", tools=(tool,)), text) == [f(s="a", n=2)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "<tool_call>no idea</tool_call>"),
        ("hermes", "Write `<tool_call>` and then JSON."),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a</tool_call>'),
        ("hermes", hermes('{"n": 1e999}')),
        ("hermes", hermes('{"n": ' + "9" * 5000 + "}")),
        ("hermes", hermes('{"n": ' + "[" * 5000 + "]" * 5000 + "}")),
        ("hermes", '{"name": "g", "arguments": {}}'),
        ("glm4.7", "The <tool_call> tag opens a call."),
        ("qwen3_coder", "<function=unknown>\n</function>"),
        ("llama3", '{"name": "Ada"}'),
        ("llama3", '{"name": "f"} is how to call it.'),
        ("functionary3.2", "Try:\n>>> print(1)\n1"),
    ],
    ids=lambda value: value[:40],
)
def test_text_that_is_no_call_is_returned_whole(name, text):
    assert split(form_for(name), text) == split(form_for(name), text, range(0, len(text), 3)) == [text]
