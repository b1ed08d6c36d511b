"""Describes the tools that OpenAI defines and the client runs: `apply_patch`, `shell`, `local_shell`, `tool_search`.

OpenAI's models were trained on these, so a request gives only their type. A local model is shown each as a function,
and its calls become that tool's own type of item.
"""

from dataclasses import dataclass, field, replace

from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import MAX_PARTS
from warmlm.api.parse.tools import MAX_TOOLS, object_schema
from warmlm.chat.messages import Tool, join_parts
from warmlm.json_types import JsonObject

_STRING = {"type": "string"}
_STRINGS = {"type": "array", "items": _STRING}
_INTEGER = {"type": "integer"}


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs. A call to it is an item of the type `NAME_call`."""

    tool: Tool
    arguments_field: str  # of the item
    defaults: JsonObject = field(default_factory=dict)  # arguments that the item must have, and the model may omit

    def to_item(self, arguments: JsonObject) -> JsonObject:
        """Return the fields of the item for a call that the model wrote."""
        missing = {name: value for name, value in self.defaults.items() if name not in arguments}
        return {"type": f"{self.tool.name}_call", self.arguments_field: {**arguments, **missing}}

    def from_item(self, item: Fields) -> JsonObject:
        """Return the arguments of a past call, without what `to_item` or the client's library filled in."""
        arguments = item.object(self.arguments_field).values
        return {
            name: value for name, value in arguments.items() if value is not None and value != self.defaults.get(name)
        }


_APPLY_PATCH = Tool(
    "apply_patch",
    "Creates, updates or deletes one file. To create a file, start every line of the diff with +. To update one, "
    "write hunks: each opens with a line @@, and then has lines of unchanged context that start with a space, lines "
    "to remove that start with -, and lines to add that start with +. Deleting needs no diff.",
    object_schema(
        {
            "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            "path": _STRING,
            "diff": _STRING,
        },
        "type",
        "path",
    ),
)
_SHELL = Tool(
    "shell",
    "Runs shell commands in order on the user's machine, and returns the output and exit code of each.",
    object_schema({"commands": _STRINGS, "timeout_ms": _INTEGER, "max_output_length": _INTEGER}, "commands"),
)
_LOCAL_SHELL = Tool(
    "local_shell",
    "Runs one program on the user's machine and returns its output. The command is the program and its arguments, "
    'such as ["bash", "-lc", "ls | head"].',
    object_schema({"command": _STRINGS, "working_directory": _STRING, "timeout_ms": _INTEGER}, "command"),
)
_TOOL_SEARCH = Tool(
    "tool_search", "Finds more tools, and makes them available.", object_schema({"query": _STRING}, "query")
)

CLIENT_TOOLS = {
    "apply_patch": ClientTool(_APPLY_PATCH, "operation", {"diff": ""}),
    "shell": ClientTool(_SHELL, "action"),
    "local_shell": ClientTool(_LOCAL_SHELL, "action", {"type": "exec", "env": {}}),
    "tool_search": ClientTool(_TOOL_SEARCH, "arguments"),
}


def read_client_tool(fields: Fields, kind: str) -> Tool | None:
    """Return the function that stands for a tool of one of these types, or None if this one is hosted."""
    tool = CLIENT_TOOLS[kind].tool
    if kind == "tool_search":
        if fields.string("execution") != "client":
            return None
        description = fields.string("description") or tool.description
        return replace(tool, description=description, parameters=fields.object("parameters").values or tool.parameters)
    environment = fields.object("environment")
    if environment.string("type") not in (None, "local"):
        return None
    skills = [_describe_skill(skill) for skill in environment.objects("skills", MAX_TOOLS)]
    return replace(tool, description=join_parts([tool.description, *skills]))


def read_shell_output(item: Fields) -> str:
    """Read a `shell_call_output` item, which has a result for each command."""
    results = []
    for result in item.objects("output", MAX_PARTS):
        outcome = result.object("outcome")
        ending = "Timed out" if outcome.string("type") == "timeout" else f"Exit code: {outcome.integer('exit_code')}"
        stderr = result.string("stderr")
        lines = [result.string("stdout"), stderr and f"stderr: {stderr}", ending]
        results.append("\n".join(filter(None, lines)))
    return join_parts(results)


def _describe_skill(skill: Fields) -> str:
    return f"The skill {skill.string('name')} is in {skill.string('path')}: {skill.string('description') or ''}"
