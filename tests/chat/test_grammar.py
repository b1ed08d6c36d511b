"""A grammar allows the model's own syntax, and whatever it allows is read back as a valid call."""

from dataclasses import replace

import jsonschema
import pytest
from support.replies import FORMATS, WITH_CHANNELS, form_for, split
from support.walks import allows, constraint_for, walk

from warmlm.chat.formats.reasoning import REASONING_FORMATS
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.grammar import reply_grammar
from warmlm.chat.messages import Conversation, Tool, ToolCall
from warmlm.errors import RequestError

SHORT = {"type": "string", "maxLength": 4}
EDIT = {"type": "object", "properties": {"at": {"enum": [1, 2]}, "to": SHORT}, "required": ["at"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "all": {"type": "boolean"},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}, "maxItems": 2},
        "mode": {"anyOf": [{"enum": ["r", "w"]}, {"type": "null"}]},
        "path": SHORT,
    },
    "required": ["path"],
    "$defs": {"edit": EDIT},
}
TOOL = Tool("edit", "", SCHEMA, strict=True)
LOOSE = Tool("note", "", {"type": "object"})
VALID = ToolCall("c1", "edit", {"all": True, "edits": [{"at": 1, "to": "x"}, {"at": 2}], "mode": None, "path": " a"})
# One for each syntax of arguments, and for each way of opening and closing a block.
KINDS = ["hermes", "qwen3_coder", "glm4.7", "kimi_k3", "minimax_m3", "gemma4", "lfm2", "mistral", "llama3", "harmony"]


def constrained(name, tools=(TOOL,), forced=True, **options):
    form = form_for(name, tools=tools, only_calls=forced, **options)
    if name not in WITH_CHANNELS and "reasoning" not in options:
        form = replace(form, reasoning=None)
    conversation = Conversation((), tools=tools, must_call=tools if forced else ())
    return form, constraint_for(grammar=reply_grammar(conversation, form))


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_is_in_the_models_own_syntax(name):
    _, constraint = constrained(name)
    calls = [VALID] if name in (*WITH_CHANNELS, "llama3") else [VALID, VALID]
    assert allows(constraint, write_calls(FORMATS[name], calls).encode())
    for wrong in ({"path": "too long"}, {"mode": "r"}):
        assert not allows(constraint, write_calls(FORMATS[name], [replace(VALID, arguments=wrong)]).encode())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    "schema",
    [
        SCHEMA,
        {"type": "object", "properties": {}},
        {"type": "object", "additionalProperties": {"enum": [1]}, "maxProperties": 1},
        {"properties": {"a": {"oneOf": [SHORT, {"enum": [1]}]}, "b": {"allOf": [EDIT]}}, "required": ["a", "b"]},
    ],
    ids=["nested", "empty", "open", "logic"],
)
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(name, schema):
    form, constraint = constrained(name, (replace(TOOL, parameters=schema),), parallel_calls=False, begins_in="content")
    if name in WITH_CHANNELS:
        form = replace(form, begins_in="start")
    texts = list(filter(None, (walk(constraint, seed) for seed in range(3))))
    assert texts
    for text in texts:
        (call,) = split(form, text)
        jsonschema.validate(call.arguments, schema)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in (*WITH_CHANNELS, "llama3")])
def test_beside_a_strict_tool_text_and_other_tools_stay_free(name):
    _, constraint = constrained(name, (TOOL, LOOSE), forced=False)
    calls = [ToolCall("c0", "note", {"any": "thing", "n": [1]}), VALID]
    assert allows(constraint, b"No need.")
    assert allows(constraint, f"I will.\n{write_calls(FORMATS[name], calls)}".encode())
    calls[1] = replace(VALID, arguments={"path": "too long"})
    assert not allows(constraint, write_calls(FORMATS[name], calls).encode())


def test_python_constants_are_allowed_only_where_the_schema_allows_them():
    _, constraint = constrained("lfm2")
    assert not allows(constraint, write_calls(FORMATS["lfm2"], [replace(VALID, arguments={"path": None})]).encode())


def test_the_markup_around_an_empty_answer_may_come_before_a_forced_call():
    (kimi,) = [each for each in REASONING_FORMATS if each.hint == "<|open|>"]
    _, constraint = constrained("kimi_k3", reasoning=kimi, begins_in="thinking")
    text = "So.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
    assert allows(constraint, (text + write_calls(FORMATS["kimi_k3"], [VALID])).encode())


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
def test_a_schema_that_cannot_be_enforced_names_its_tool(name):
    with pytest.raises(RequestError, match="the tool edit"):
        constrained(name, (replace(TOOL, parameters={"properties": {"a": {"$ref": "#/nowhere"}}}),))


@pytest.mark.parametrize("name", KINDS)
def test_arguments_may_come_in_the_schemas_order_or_in_the_one_that_the_prompt_shows(name):
    schema = {"properties": dict.fromkeys(["old", "new", "path"], SHORT), "required": ["path"]}
    _, constraint = constrained(name, (replace(TOOL, parameters=schema),))
    for keys in (["old", "new", "path"], ["path", "new", "old"]):
        call = replace(VALID, arguments=dict.fromkeys(keys, "x"))
        assert allows(constraint, write_calls(FORMATS[name], [call]).encode())
