"""Reads the tools of a Messages request.

Anthropic defines some tools that the client runs, such as `bash`. Its models were trained on them, so a request
gives only their type. A local model is shown a description and a schema for each.
"""

import json
from dataclasses import replace

from warmlm.api.parse.field_rules import undated
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import MAX_PARTS
from warmlm.api.parse.tools import MAX_TOOLS, ToolChoice, object_schema, read_tool
from warmlm.chat.messages import Tool, join_parts
from warmlm.json_types import JsonObject

_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_INTEGERS = {"type": "array", "items": _INTEGER}
_FILE_ARGUMENTS = {
    "path": _STRING,
    "view_range": _INTEGERS,
    "file_text": _STRING,
    "old_str": _STRING,
    "new_str": _STRING,
    "insert_line": _INTEGER,
}
_FILE_COMMANDS = (
    "view shows a file or a folder at path, or only the lines in view_range [first, last]. create writes file_text "
    "to path. str_replace replaces old_str, which must occur exactly once, with new_str."
)
# The versions of the text editor that can undo an edit, and that take the text to insert as `new_str`.
_EARLY_EDITORS = ("text_editor_20241022", "text_editor_20250124")

_Definition = tuple[str, JsonObject]  # a description and a schema


def read_tools(fields: Fields) -> list[Tool]:
    """Read the tools that the client runs. Hosted ones are skipped, since agents offer them to every server."""
    entries = fields.objects("tools", MAX_TOOLS)
    tools = [tool for tool in map(read_one_tool, entries) if tool]
    # warmlm does not run a hosted tool search, so the model could never find a deferred tool.
    if any((entry.string("type") or "").startswith("tool_search_tool") for entry in entries):
        return [replace(tool, deferred=False) for tool in tools]
    return tools


def read_one_tool(fields: Fields) -> Tool | None:
    """Read one tool's definition, or return None if it is hosted."""
    kind = undated(fields.string("type") or "custom")
    if kind == "custom" or "input_schema" in fields:
        tool = read_tool(fields, "input_schema")
    elif kind in _DEFINITIONS:
        description, schema = _DEFINITIONS[kind](fields)
        tool = replace(read_tool(fields, "input_schema"), description=description, parameters=schema)
    else:
        return None
    examples = [
        f"Example input: {json.dumps(example.values, ensure_ascii=False)}"
        for example in fields.objects("input_examples", MAX_PARTS)
    ]
    return replace(tool, description=join_parts([tool.description, *examples]), deferred=fields.flag("defer_loading"))


def read_tool_choice(fields: Fields) -> ToolChoice:
    choice = fields.object("tool_choice")
    kind = choice.one_of("type", _MODES, "auto")
    parallel = not choice.flag("disable_parallel_tool_use")
    if kind == "tool":
        return ToolChoice("required", [choice.required_string("name")], parallel=False)
    return ToolChoice(_MODES[kind], None, parallel)


def _one_of(*values: str) -> JsonObject:
    return {"type": "string", "enum": list(values)}


def _bash(fields: Fields) -> _Definition:
    description = (
        "Runs a command in a bash shell and returns its output. The shell keeps its state between calls. "
        "Set restart, with no command, to start a new shell."
    )
    return description, object_schema({"command": _STRING, "restart": {"type": "boolean"}})


def _text_editor(fields: Fields) -> _Definition:
    commands = ["view", "create", "str_replace", "insert"]
    arguments = dict(_FILE_ARGUMENTS)
    sentences = ["Views and edits text files.", _FILE_COMMANDS]
    if fields.string("type") in _EARLY_EDITORS:
        commands.append("undo_edit")
        sentences.append("insert adds new_str after the line insert_line. undo_edit reverts the last edit of path.")
    else:
        arguments["insert_text"] = _STRING
        sentences.append("insert adds insert_text after the line insert_line.")
    limit = fields.integer("max_characters", 1)
    if limit:
        sentences.append(f"A view is cut after {limit} characters.")
    return " ".join(sentences), object_schema({"command": _one_of(*commands), **arguments}, "command", "path")


def _memory(fields: Fields) -> _Definition:
    description = (
        "Keeps notes as files in the folder /memories, which lasts between conversations. View that folder before "
        f"you start a task, and record your progress in it. {_FILE_COMMANDS} insert adds insert_text after the line "
        "insert_line. delete removes path. rename moves old_path to new_path."
    )
    command = _one_of("view", "create", "str_replace", "insert", "delete", "rename")
    more = dict.fromkeys(("insert_text", "old_path", "new_path"), _STRING)
    return description, object_schema({"command": command, **_FILE_ARGUMENTS, **more}, "command")


def _computer(fields: Fields) -> _Definition:
    width = fields.integer("display_width_px", 1)
    height = fields.integer("display_height_px", 1)
    description = (
        f"Controls the mouse and keyboard of a screen of {width} by {height} pixels. A coordinate is [x, y] from the "
        "top left. The action type writes text, and key presses the keys that text names, such as ctrl+s."
    )
    actions = ["screenshot", "key", "type", "cursor_position", "mouse_move", "left_click", "left_click_drag"]
    actions += ["right_click", "middle_click", "double_click"]
    arguments: dict[str, JsonObject] = {"coordinate": _INTEGERS, "text": _STRING}
    if fields.string("type") != "computer_20241022":
        actions += ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"]
        arguments["start_coordinate"] = _INTEGERS
        arguments["scroll_direction"] = _one_of("up", "down", "left", "right")
        arguments["scroll_amount"] = _INTEGER
        arguments["duration"] = {"type": "number"}
    if fields.flag("enable_zoom"):
        actions.append("zoom")
        arguments["region"] = _INTEGERS
    return description, object_schema({"action": _one_of(*actions), **arguments}, "action")


def _wait(fields: Fields) -> _Definition:
    description = "Waits until a tool call that is still running has a result."
    limit = fields.integer("max_wait_seconds", 0)
    if limit:
        description += f" One wait lasts {limit} seconds at most."
    return description, object_schema({"timeout_seconds": _INTEGER})


_DEFINITIONS = {"bash": _bash, "text_editor": _text_editor, "memory": _memory, "computer": _computer, "wait": _wait}
