"""What a client changes from turn to turn, and can't matter to the answer, does not change the prompt."""

import random
import re
from dataclasses import replace
from functools import cache

import pytest
from support.templates import CHATML, TEMPLATES, conversation, prompter_with, rendered

from warmlm.chat.messages import Message, Tool, ToolCall

EDIT = Tool("edit", "", {"properties": {"all": {"type": "boolean", "default": False}, "old": {}, "new": {}}})
SEARCH = Tool("search", "Finds tools", {})
FETCH = Tool("fetch", "Gets a page", {}, deferred=True)
UNUSED = Tool("unused", "Is never loaded", {}, deferred=True)
COUNT = "<total_tokens>1498211 tokens left</total_tokens>"


@cache
def prompter():
    return prompter_with(TEMPLATES["hermes"])


@pytest.mark.parametrize(
    "system", ["x-anthropic-billing-header: cc_version=2; cch=123;\n\nHelp.", f"Help.\n\n{COUNT}\n\n{COUNT}"]
)
def test_lines_that_are_new_in_each_request_are_dropped(system):
    assert rendered(prompter(), ("system", system), ("user", "b")) == rendered(
        prompter(), ("system", "Help."), ("user", "b")
    )


def test_a_count_alone_is_no_message_but_a_user_may_quote_it():
    assert rendered(prompter(), ("user", COUNT), ("system", COUNT)).count(COUNT) == 1


@pytest.mark.parametrize(
    ("sent", "is_same"),
    [
        ({"all": False, "old": "a", "new": 1}, True),
        ({"all": True, "old": "a", "new": 1}, False),
        ({"old": "b", "new": 1}, False),
        ({"old": "a", "new": True}, False),
        ({"old": "a"}, False),
    ],
)
def test_a_call_is_shown_as_the_model_wrote_it_unless_its_meaning_changed(sent, is_same):
    def shown(call):
        return rendered(prompter(), ("user", "a"), Message("assistant", tool_calls=(call,)), tools=(EDIT,))

    written = {"new": 1, "old": "a"}
    assert shown(ToolCall("1", "edit", sent, written)) == shown(ToolCall("1", "edit", written if is_same else sent))


def test_a_deferred_tool_is_defined_where_it_was_loaded():
    before = rendered(prompter(), ("user", "a"), tools=(UNUSED, SEARCH))
    searched = Message("assistant", tool_calls=(ToolCall("1", "search", {}),))
    loading = Message("tool", tool_call_id="1", loaded_tools=("fetch",))
    later = conversation(("user", "a"), searched, loading, loading, tools=(UNUSED, FETCH, SEARCH))
    prompt = prompter().chat(later)
    after = prompter().vocabulary.decode(prompt.tokens)
    assert after.startswith(before) and after.count("Gets a page") == 1 and "unused" not in after
    assert [tool.name for tool in prompt.reply_format.tools] == ["fetch", "search"]


def test_a_deferred_tool_that_is_forced_is_shown():
    forced = conversation(("user", "a"), tools=(SEARCH, FETCH), must_call=(FETCH,))
    assert "Gets a page" in prompter().vocabulary.decode(prompter().chat(forced).tokens)
    assert "fetch" not in prompter().chat(replace(forced, must_call=forced.tools)).grammar


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return [shuffled(member, chance) for member in value] if isinstance(value, list) else value


@pytest.mark.parametrize("template", [TEMPLATES["hermes"], CHATML], ids=["own", "taught"])
def test_the_order_of_a_schemas_keys_does_not_change_the_prompt(template):
    place = {"type": "object", "properties": {"type": {"enum": ["b", "a"]}, "at": {"default": {"y": 1, "x": 2}}}}
    properties = {"to": {"$ref": "#/$defs/place"}, "from": {"type": "string", "maxLength": 9}, "z": {}, "by": {}}
    schema = {"type": "object", "properties": properties, "required": ["to", "from"], "$defs": {"place": place}}
    own = prompter_with(template)
    prompts = []
    for seed in range(8):
        tools = (Tool("go", "", shuffled(schema, random.Random(seed))),)
        prompts.append(own.chat(conversation(("user", "Hi"), tools=tools, must_call=tools)))
    assert all(prompt.tokens == prompts[0].tokens for prompt in prompts)
    text = own.vocabulary.decode(prompts[0].tokens)
    assert text.index('"to"') < text.index('"from"') < text.index('"by"') < text.index('"z"') and '["b", "a"]' in text


@pytest.mark.parametrize(
    ("ids", "results", "shown"),
    [
        ("abc", [("c", None, "3"), ("a", None, "1"), ("b", None, "2")], ["1", "2", "3"]),
        ("abc", [("b", None, "2")], ["[no result]", "2"]),
        ("abc", [("old", None, "late"), ("a", None, "1")], ["1", "late"]),
        ("abc", [("x", "h", "3"), ("y", None, "1"), ("b", None, "2")], ["1", "2", "3"]),
        ("aaa", [("a", None, "1"), ("a", None, "2"), ("a", None, "3")], ["1", "2", "3"]),
        (["", "", ""], [(None, "h", "3"), (None, "f", "1"), (None, "g", "2"), (None, "g", "4")], ["1", "2", "3", "4"]),
    ],
)
@pytest.mark.parametrize("template", [TEMPLATES["hermes"], CHATML], ids=["own", "taught"])
def test_results_are_shown_in_the_order_of_their_calls(template, ids, results, shown):
    earlier = Message("assistant", tool_calls=(ToolCall("old", "f", {}),))
    turn = Message("assistant", "Now.", tool_calls=tuple(map(ToolCall, ids, "fgh", [{}] * 3)))
    answers = [Message("tool", text, name, tool_call_id=call_id) for call_id, name, text in results]
    text = rendered(prompter_with(template), ("user", "Hi"), earlier, ("user", "And?"), turn, *answers, tools=(EDIT,))
    found = re.findall(r"(?:tool\n|The result of (\w+) is: )([^<\n]+)", text.partition("Now.")[2])
    assert [result for _, result in found] == shown
    if template == CHATML and "late" not in shown:
        assert "".join(name for name, _ in found).startswith("fgh"[: len(shown)])
