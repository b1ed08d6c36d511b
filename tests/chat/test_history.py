"""What a client changes from turn to turn, and can't matter to the answer, does not change the prompt."""

from dataclasses import replace
from functools import cache

import pytest
from support.templates import TEMPLATES, conversation, prompter_with, rendered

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
