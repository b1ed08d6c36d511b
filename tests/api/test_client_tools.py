"""The tools that a vendor defines and the client runs."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent
from support.servers import user

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ({"type": "bash_20250124", "name": "bash"}, {"command": "ls"}),
        ({"type": "text_editor_20250124", "name": "str_replace_editor"}, {"command": "undo_edit", "path": "a"}),
        ({"type": "text_editor_20250728", "name": "edit"}, {"command": "insert", "path": "a", "insert_text": " b"}),
        ({"type": "memory_20250818", "name": "memory"}, {"command": "rename", "old_path": "a", "new_path": "b"}),
        (
            {"type": "computer_20250124", "name": "computer", "display_width_px": 800, "display_height_px": 600},
            {"action": "left_click", "coordinate": [1, 2]},
        ),
    ],
)
def test_anthropics_tools_are_described_and_their_schemas_admit_their_calls(agent, script, tool, arguments):
    script.say(agent.served, call_text(tool["name"], arguments))
    reply = agent.post(MESSAGES, messages=[user("Go")], max_tokens=200, tools=[tool], tool_choice={"type": "any"})
    assert [(block["name"], block["input"]) for block in reply["content"][:1]] == [(tool["name"], arguments)]


def test_a_tools_examples_are_shown_and_a_hosted_tool_is_not(agent, submitted):
    tool = {"name": "look", "input_schema": {"type": "object"}, "input_examples": [{"at": "the sky"}]}
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    agent.post(MESSAGES, messages=[user("Go")], max_tokens=1, tools=[tool, hosted])
    assert "the sky" in submitted.text and "web_search" not in submitted.text


@pytest.mark.parametrize(
    ("kind", "arguments", "field", "output", "shown"),
    [
        (
            "apply_patch",
            {"type": "update_file", "path": "a.py", "diff": "@@\n-  a\n+  b\n"},
            "operation",
            {"status": "failed", "output": "No such file"},
            "Failed.\n\nNo such file",
        ),
        (
            "shell",
            {"commands": ["ls"]},
            "action",
            {"output": [{"stdout": "a.py", "stderr": "oh", "outcome": {"type": "exit", "exit_code": 2}}]},
            "a.py\nstderr: oh\nExit code: 2",
        ),
        ("local_shell", {"command": ["ls", "-l"]}, "action", {"output": "a.py"}, "a.py"),
    ],
)
def test_openais_tools_go_out_as_their_own_items_and_come_back(
    agent, script, submitted, kind, arguments, field, output, shown
):
    written = call_text(kind, arguments)
    script.say(agent.served, written)
    tools = [{"type": kind}]
    events = [RESPONSE_EVENT.validate_python(event) for event in agent.events(RESPONSES, input="Go", tools=tools)]
    (item,) = events[-1].response.output
    assert item.type == f"{kind}_call"
    assert getattr(item, field).model_dump().items() >= arguments.items()

    result = {"type": f"{kind}_call_output", "call_id": item.call_id, **output}
    agent.post(RESPONSES, input=[user("Go"), item.model_dump(), result], tools=tools, max_output_tokens=1)
    assert f"{written}<|im_end|>\n<|im_start|>tool\n{shown}<|im_end|>" in submitted.text


def test_a_shell_in_the_vendors_container_is_skipped_and_a_local_one_can_be_forced(agent, submitted):
    hosted = {"type": "shell", "environment": {"type": "container_auto"}}
    agent.post(RESPONSES, input="Go", tools=[hosted], max_output_tokens=1)
    assert "shell" not in submitted.text
    agent.post(RESPONSES, input="Go", tools=[{"type": "shell"}], tool_choice={"type": "shell"}, max_output_tokens=1)
    assert "shell" in submitted.text and submitted[-1].constraint
