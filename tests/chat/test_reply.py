import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.replies import form_for, split

from warmlm.chat.arguments import coerce
from warmlm.chat.messages import ToolCall
from warmlm.chat.reply import Thought


def f(**arguments):
    return ToolCall("", "f", arguments)


def tagged(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("json", "\n<think>\na b\n</think>\n\nc\n", [Thought("a b"), "c\n"]),
        ("json", "a <think>b</think>", ["a <think>b</think>"]),
        ("json", "<thin", ["<thin"]),
        ("json", "<think>" + tagged("{}") + "</think>", [Thought(tagged("{}"))]),
        ("json", "Sure.\n\n" + tagged('{"n": 7.0}') + "\n" + tagged('{"n": "8"}') + "\n", ["Sure.", f(n=7), f(n=8)]),
        ("json", tagged('{"s": "</tool_call>"}'), [f(s="</tool_call>")]),
        ("json", tagged('{"n": 1,}'), [f(n=1)]),
        ("json", tagged("{'s': 'a'}"), [f(s="a")]),
        ("json", tagged('"{\\"n\\": 1}"'), [f(n=1)]),
        ("json", '<tool_call>{"name": "f", "arguments": {"n": 1}', [f(n=1)]),
        ("json", "<tool_call>no idea</tool_call>", ["no idea"]),
        ("json", '<tool_call>{"name": "f", "arguments": {"s": "a</tool_call>', ['{"name": "f", "arguments": {"s": "a']),
        ("described", '<tool_call>[{"name": "f", "arguments": {}}, {"name": "f"}]</tool_call>', [f(), f()]),
        ("described", '{"name": "f", "arguments": {"n": 2}}', [f(n=2)]),
        ("llama3", '{"name": "f", "parameters": {"n": 2}}', [f(n=2)]),
        ("llama3", '{"name": "Ada"}', ['{"name": "Ada"}']),
        ("mistral", 'a[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[CALL_ID]abc[ARGS]{}', ["a", f(n=1), f()]),
        ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}}]', [f(n=1)]),
        (
            "qwen3_coder",
            '<tool_call>\n<function=f>\n<parameter=s>\n{"\n</parameter>\n</function>\n</tool_call>',
            [f(s='{"')],
        ),
        ("qwen3_coder", tagged('{"n": 1}'), [f(n=1)]),
        (
            "harmony",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            [Thought("a"), "b"],
        ),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1.0}', [f(n=1)]),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"s": "<|end|>"}', [f(s="<|end|>")]),
    ],
)
def test_replies_whole_and_a_character_at_a_time(name, text, parts):
    assert split(form_for(name), text) == split(form_for(name), text, range(len(text))) == parts


@pytest.mark.parametrize("end", [5, 20, -3])
def test_a_call_that_is_cut_off_leaks_nothing(end):
    assert split(form_for("json"), "a" + tagged('{"n": 1}')[:end], cut_off=True) == ["a"]


def test_thinking_that_is_cut_off_stays_thinking():
    assert split(form_for("json", begins_in="thinking"), "a </thi", cut_off=True) == [Thought("a </thi")]


def test_a_marker_in_a_json_reply_is_text():
    assert split(form_for("json", json_content=True), '"<tool_call>"') == ['"<tool_call>"']


MARKUP = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "f[ARGS]",
    "<|channel|>",
    "analysis",
    "<|message|>",
    "<|end|>",
]
PIECES = st.sampled_from([*MARKUP, "to=functions.f", '{"name": "f"}', "{", "}", '"', "\\", " ", "\n", "a", "<"])


@pytest.mark.parametrize("name", ["json", "described", "llama3", "mistral", "qwen3_coder", "harmony"])
@given(
    st.lists(PIECES, max_size=14).map("".join), st.lists(st.integers(0, 200), max_size=8), st.booleans(), st.booleans()
)
def test_no_split_changes_the_result(name, text, cuts, cut_off, json_content):
    form = form_for(name, json_content=json_content)
    assert (
        split(form, text, (), cut_off)
        == split(form, text, cuts, cut_off)
        == split(form, text, range(len(text)), cut_off)
    )


@pytest.mark.parametrize(
    ("value", "schema", "coerced"),
    [
        (7.5, {"type": "integer"}, 7.5),
        ("7.0", {"type": ["integer", "null"]}, 7),
        ("null", {"anyOf": [{"type": "integer"}, {"type": "null"}]}, None),
        ("7", {"type": ["integer", "string"]}, "7"),
        ("7", {"anyOf": [{"type": "integer"}, {"const": "7"}]}, "7"),
        ("True", {"type": "boolean"}, True),
        (7, {"type": "string"}, "7"),
        ('[1.0, "2"]', {"type": "array", "items": {"$ref": "#/$defs/n"}}, [1, 2]),
        ("x", {"$ref": "#/$defs/loop"}, "x"),
    ],
)
def test_values_are_coerced_by_the_schema(value, schema, coerced):
    result = coerce(value, schema, {"$defs": {"n": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}})
    assert repr(result) == repr(coerced)
