"""What coding agents change from one request to the next must not cost the prefix cache."""

import json

import pytest
from support.servers import CHAT, user, wait_until

from warmlm.inference.loaded import LoadedModel

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
STRING = {"type": "string"}
EDIT_SCHEMA = {
    "type": "object",
    "properties": {"path": STRING, "new": STRING, "all": {"type": "boolean", "default": False}},
}
EDIT = {"name": "Edit", "input_schema": EDIT_SCHEMA}
EDIT_CALL = '<tool_call>\n{"name": "Edit", "arguments": {"path": "a.py", "new": "b"}}\n</tool_call>'
REORDERED = {"all": False, "new": "b", "path": "a.py"}
SEARCH = {"name": "Search", "input_schema": {"type": "object"}}
FETCH = {"name": "Fetch", "description": "Gets a page", "input_schema": {"type": "object"}, "defer_loading": True}


def assistant(content):
    return {"role": "assistant", "content": content}


def result_for(call_id, content="Done"):
    return user([{"type": "tool_result", "tool_use_id": call_id, "content": content}])


def test_a_call_that_comes_back_reordered_and_with_a_default_is_rendered_as_written(agent, script, submitted):
    script.say(agent.served, EDIT_CALL)
    (call,) = agent.post(MESSAGES, messages=[user("Go")], tools=[EDIT], max_tokens=200)["content"]

    def prompt_after(arguments):
        history = [user("Go"), assistant([call | {"input": arguments}]), result_for(call["id"])]
        agent.post(MESSAGES, messages=history, tools=[EDIT], max_tokens=1)
        return submitted.text

    assert EDIT_CALL in prompt_after(REORDERED)
    assert '"c"' in prompt_after(REORDERED | {"new": "c"})


def test_calls_are_remembered_in_chat_and_in_responses(agent, script, submitted):
    script.say(agent.served, EDIT_CALL)
    function = {"name": "Edit", "parameters": EDIT_SCHEMA}
    tools = [{"type": "function", "function": function}]
    call = agent.chunks(tools=tools)[1]["choices"][0]["delta"]["tool_calls"][0]
    call["function"]["arguments"] = json.dumps(REORDERED)
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Done"}
    agent.chat(messages=[user("Hi"), {"role": "assistant", "tool_calls": [call]}, result], tools=tools, max_tokens=1)
    assert EDIT_CALL in submitted.text

    tools = [{"type": "function", **function}]
    (item,) = agent.post(RESPONSES, input="Hi", tools=tools)["output"]
    output = {"type": "function_call_output", "call_id": item["call_id"], "output": "Done"}
    history = [user("Hi"), item | {"arguments": json.dumps(REORDERED)}, output]
    agent.post(RESPONSES, input=history, tools=tools, max_output_tokens=1)
    assert EDIT_CALL in submitted.text


def test_a_deferred_tool_is_shown_once_where_it_was_loaded(agent, submitted):
    unused = FETCH | {"name": "Unused", "description": "Never shown"}
    history = [user("Go")]
    agent.post(MESSAGES, messages=history, tools=[SEARCH, unused, EDIT], max_tokens=1)
    before = submitted.text
    for call_id in ("a", "b"):
        history.append(assistant([{"type": "tool_use", "id": call_id, "name": "Search", "input": {}}]))
        history.append(result_for(call_id, [{"type": "tool_reference", "tool_name": "Fetch"}]))
    agent.post(MESSAGES, messages=history, tools=[SEARCH, FETCH, unused, EDIT], max_tokens=1)
    assert submitted.text.startswith(before)
    assert submitted.text.count("Gets a page") == 1 and "Never shown" not in submitted.text


@pytest.mark.parametrize(
    "more",
    [
        {"tools": [FETCH, {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]},
        {"tools": [FETCH], "tool_choice": {"type": "tool", "name": "Fetch"}},
    ],
)
def test_a_deferred_tool_that_could_not_be_loaded_in_time_is_shown_at_once(agent, submitted, more):
    agent.post(MESSAGES, messages=[user("Go")], max_tokens=1, **more)
    assert "Gets a page" in submitted.text


def test_a_tool_search_in_responses_loads_tools_that_can_then_be_called(agent, script, submitted):
    tools = [{"type": "tool_search", "execution": "client"}]
    script.say(agent.served, '<tool_call>\n{"name": "tool_search", "arguments": {"query": "edit"}}\n</tool_call>')
    first = agent.post(RESPONSES, input="Go", tools=tools)
    before = submitted.text
    (search,) = first["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "edit"})

    found = [{"type": "function", "name": "Edit", "parameters": EDIT_SCHEMA, "defer_loading": True}]
    output = {"type": "tool_search_output", "call_id": search["call_id"], "tools": found}
    script.say(agent.served, EDIT_CALL)
    (call,) = agent.post(RESPONSES, previous_response_id=first["id"], input=[output], tools=tools)["output"]
    assert submitted.text.startswith(before) and '"path"' in submitted.text
    assert (call["type"], call["name"]) == ("function_call", "Edit")


def test_tools_that_open_the_input_are_the_same_as_the_requests_own(agent, submitted):
    tools = [{"type": "function", "name": "Edit", "parameters": EDIT_SCHEMA}]
    agent.post(RESPONSES, input="Go", tools=tools, max_output_tokens=1)
    expected = submitted.text
    added = {"type": "additional_tools", "role": "developer", "tools": tools}
    agent.post(RESPONSES, input=[added, user("Go")], max_output_tokens=1)
    assert submitted.text == expected


def test_thinking_that_is_omitted_comes_back_in_its_signature(agent, script, submitted):
    script.say(agent.served, "<think>\nA secret</think>", EDIT_CALL)
    ask = {"model": "m", "tools": [EDIT], "max_tokens": 200, "thinking": {"type": "adaptive", "display": "omitted"}}
    with agent.anthropic.messages.stream(messages=[user("Go")], **ask) as stream:
        thinking, call = stream.get_final_message().content
    assert thinking.thinking == ""
    history = [user("Go"), assistant([thinking.model_dump(), call.model_dump()]), result_for(call.id)]
    reply = agent.post(MESSAGES, messages=history, **ask)
    assert "A secret" in submitted.text and "A secret" not in json.dumps(reply)


def test_reasoning_comes_back_in_its_encrypted_content(agent, script, submitted):
    script.say(agent.served, "<think>\nA plan</think>", EDIT_CALL)
    tools = [{"type": "function", "name": "Edit", "parameters": EDIT_SCHEMA}]
    reasoning, call = agent.post(RESPONSES, input="Go", tools=tools, include=["reasoning.encrypted_content"])["output"]
    bare = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "Done"}
    agent.post(RESPONSES, input=[user("Go"), bare, call, output], tools=tools, max_output_tokens=1)
    assert "A plan" in submitted.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_the_history_without_its_reasoning_is_prefilled_before_the_next_turn(agent, script, monkeypatch, path, stream):
    jobs = []
    prefill = LoadedModel.prefill_when_idle
    monkeypatch.setattr(LoadedModel, "prefill_when_idle", lambda *args: jobs.append(prefill(*args)) or jobs[-1])
    question = user(f"{path} {stream}")
    answer = "A long answer. " * 8 + "End"
    script.say(agent.served, "<think>\nHm</think>", answer)
    body = {"input": [question]} if path == RESPONSES else {"messages": [question], "max_tokens": 400}
    (agent.events if stream else agent.post)(path, **body)
    wait_until(lambda: jobs and jobs[-1].ended)
    usage = agent.chat(messages=[question, assistant(answer), user("More")], max_tokens=1)["usage"]
    assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] < 25
