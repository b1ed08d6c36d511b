"""The features that only Anthropic's dialect has."""

import anthropic
import pytest
from support.servers import user

MESSAGES = "/v1/messages"
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("read", "note")]


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def tool_loop(*names):
    history = [user("Go")]
    for index, name in enumerate(names):
        history.append(assistant({"type": "tool_use", "id": f"c{index}", "name": name, "input": {"n": f"in{index}"}}))
        history.append(user([{"type": "tool_result", "tool_use_id": f"c{index}", "content": f"out{index} " * 20}]))
    return history


def test_a_cap_of_zero_only_warms_the_cache(client):
    ask = {"model": "m", "system": "Warm this system prompt.", "messages": [user("Hi")]}
    warming = client.anthropic.messages.create(max_tokens=0, **ask)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert client.anthropic.messages.create(max_tokens=1, **ask).usage.input_tokens == 1


@pytest.mark.parametrize(("cap", "reason"), [(32000, "model_context_window_exceeded"), (2, "max_tokens")])
def test_a_full_context_has_its_own_stop_reason(client, cap, reason):
    reply = client.post(MESSAGES, messages=[user("x" * 4060)], max_tokens=cap, ignore_eos=True)
    assert reply["stop_reason"] == reason


def test_the_model_list_has_anthropics_shape_for_its_clients(client):
    page = client.anthropic.models.list()
    (model,) = [anthropic.types.ModelInfo.model_validate(model.to_dict()) for model in page]
    assert (model.id, model.max_input_tokens, page.has_more) == (client.served.name, 4096, False)
    assert not model.capabilities.image_input.supported
    assert client.anthropic.models.retrieve(model.id).display_name == model.id
    assert client.get("/v1/models")["data"][0]["owned_by"] == "warmlm"


def test_old_tool_results_are_cleared_once_the_trigger_is_passed(agent, submitted):
    edit = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 3},
        "keep": {"type": "tool_uses", "value": 1},
        "exclude_tools": ["note"],
        "clear_tool_inputs": True,
    }
    ask = {"model": "m", "tools": TOOLS, "context_management": {"edits": [edit]}}
    create = agent.anthropic.beta.messages.create
    assert create(messages=tool_loop("read", "read", "read"), max_tokens=1, **ask).context_management is None

    history = tool_loop("read", "note", "read", "read")
    (applied,) = create(messages=history, max_tokens=1, **ask).context_management.applied_edits
    assert [index for index in range(4) if f"out{index}" in submitted.text] == [1, 3]
    assert [index for index in range(4) if f"in{index}" in submitted.text] == [1, 3]
    whole = agent.post(f"{MESSAGES}/count_tokens", messages=history, tools=TOOLS)["input_tokens"]
    counted = agent.anthropic.beta.messages.count_tokens(messages=history, **ask)
    assert counted.context_management.original_input_tokens == whole
    assert (applied.cleared_tool_uses, applied.cleared_input_tokens) == (2, whole - counted.input_tokens)

    edit["clear_at_least"] = {"type": "input_tokens", "value": whole}
    assert create(messages=history, max_tokens=1, **ask).context_management is None


@pytest.mark.parametrize(("keep", "cleared"), [("all", []), (None, [2]), ({"type": "thinking_turns", "value": 2}, [1])])
def test_the_thinking_of_old_turns_is_cleared(agent, keep, cleared):
    turn = assistant({"type": "thinking", "thinking": "Hm", "signature": ""}, {"type": "text", "text": "Ok"})
    edits = [{"type": "clear_thinking_20251015", "keep": keep}]
    history = [*[user("Go"), turn] * 3, user("Go")]
    reply = agent.post(MESSAGES, messages=history, max_tokens=1, context_management={"edits": edits})
    applied = reply.get("context_management", {}).get("applied_edits", [])
    assert [edit["cleared_thinking_turns"] for edit in applied] == cleared


def test_a_thread_continues_from_a_reply_and_an_unknown_one_is_not_found(client, script, submitted):
    script.say(client.served, "Ok")
    first = client.post(MESSAGES, system="Help.", messages=[user("One")], max_tokens=9, thread={"type": "create"})
    thread = {"type": "continue", "previous_message_id": first["id"]}
    client.post(MESSAGES, messages=[user("Two")], max_tokens=9, thread=thread)
    continued = submitted.text
    history = [user("One"), assistant(*first["content"]), user("Two")]
    client.post(MESSAGES, system="Help.", messages=history, max_tokens=9)
    assert continued == submitted.text
    error = client.post(MESSAGES, 404, messages=[user("Two")], thread=thread | {"previous_message_id": "msg_1"})
    assert "whole conversation" in error["error"]["message"]


def test_a_system_message_can_last_for_one_turn(agent, submitted):
    history = [user("One"), {"role": "system", "content": "A reminder", "clear_at": "next_user_message"}]
    agent.post(MESSAGES, messages=history, max_tokens=1)
    assert "A reminder" in submitted.text
    agent.post(MESSAGES, messages=[*history, {"role": "assistant", "content": "Ok"}, user("Two")], max_tokens=1)
    assert "A reminder" not in submitted.text


def test_a_summary_stands_for_what_came_before_it(agent, submitted):
    summary = assistant({"type": "compaction", "content": "We agreed."}, {"type": "text", "text": "Ok"})
    agent.post(MESSAGES, system="Help.", messages=[user("Long ago"), summary, user("Now")], max_tokens=1)
    assert "Help." in submitted.text and "We agreed." in submitted.text and "Long ago" not in submitted.text


def test_a_tool_can_be_added_and_removed_in_mid_conversation(agent, submitted):
    definition = {"name": "late", "description": "Comes late", "input_schema": {"type": "object"}}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "note"}},
    ]
    agent.post(MESSAGES, messages=[user("Go on"), {"role": "system", "content": changes}], tools=TOOLS, max_tokens=1)
    after = submitted.text.partition("Go on")[2]
    assert "Comes late" in after and "note is no longer available" in after
