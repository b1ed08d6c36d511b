"""Converts messages and tools into the values that Ollama gives a template."""

from collections.abc import Sequence
from itertools import groupby

from warmlm.chat.templates.go.values import JsonMap, JsonSlice, Slice, Struct, TypeNames, Value
from warmlm.json_types import Json, JsonObject

_TYPESCRIPT_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "array": "any[]",
    "object": "Record<string, any>",
    "null": "null",
}


def collated(messages: Sequence[JsonObject]) -> list[Struct]:
    """Joins each run of messages that have one role, as Ollama does. Each tool result stays on its own."""
    joined: list[Struct] = []
    for role, run in groupby(messages, key=lambda each: each["role"]):
        neighbours = list(run)
        joined += map(message, neighbours) if role == "tool" else [message(*neighbours)]
    return joined


def message(*run: JsonObject) -> Struct:
    """Makes one message of several. Ollama keeps only the first one's calls, which leaves results with no call."""
    first = run[0]
    calls = [call for each in run for call in each.get("tool_calls", ())]
    return _struct(
        Role=first["role"],
        Content="\n\n".join(_text(each["content"]) for each in run),
        Thinking=first.get("thinking", ""),
        Images=Slice(()),
        ToolCalls=Slice([_call(index, call) for index, call in enumerate(calls)]),
        ToolName=first.get("name", "") if first["role"] == "tool" else "",
        ToolCallID=first.get("tool_call_id", ""),
    )


def tool_list(tools: Sequence[JsonObject]) -> JsonSlice:
    return JsonSlice([_tool(tool["function"]) for tool in tools])


def _text(content: Json) -> str:
    if not isinstance(content, str):
        raise ValueError("a Go template takes only text")
    return content


def _call(index: int, call: JsonObject) -> Struct:
    function = call["function"]
    if not isinstance(function["arguments"], dict):
        raise ValueError("a Go template takes a call's arguments only as an object")
    arguments = JsonMap(function["arguments"])
    return _struct(ID=call["id"], Function=_struct(Index=index, Name=function["name"], Arguments=arguments))


def _tool(function: JsonObject) -> Struct:
    name, description = function["name"], function["description"]
    parameters = _parameters(function["parameters"])
    in_json = {"name": name, "description": description, "parameters": parameters}
    struct = Struct({"Name": name, "Description": description, "Parameters": parameters}, in_json)
    return Struct({"Type": "function", "Items": None, "Function": struct}, {"type": "function", "function": struct})


def _parameters(schema: JsonObject) -> Struct:
    """Keeps the keywords that Ollama keeps, in its order."""
    properties = _properties(schema)
    kind, definitions, items = schema.get("type") or "", schema.get("$defs"), schema.get("items")
    required = _list(schema, "required")
    optional = _stated({"$defs": definitions, "items": items, "required": required or None})
    fields = {"Type": kind, "Defs": definitions, "Items": items, "Required": required}
    return Struct(
        {**fields, "Properties": properties or JsonMap()}, {"type": kind, **optional, "properties": properties}
    )


def _properties(schema: JsonObject) -> JsonMap | None:
    listed = schema.get("properties")
    return JsonMap({name: _property(each) for name, each in listed.items()}) if isinstance(listed, dict) else None


def _property(source: Json) -> Struct:
    schema = source if isinstance(source, dict) else {}  # A schema may be just `true`.
    kind = schema.get("type")
    names = TypeNames([kind] if isinstance(kind, str) else [str(name) for name in _list(schema, "type")])
    options = Slice([_property(each) for each in _list(schema, "anyOf")])
    typescript = [each.fields["ToTypeScriptType"] for each in options]
    typescript = typescript or [_TYPESCRIPT_TYPES.get(name, "any") for name in names]
    properties = _properties(schema)
    fields = {
        "AnyOf": options,
        "Type": names,
        "Items": schema.get("items"),
        "Description": schema.get("description") or "",
        "Enum": _list(schema, "enum"),
        "Properties": properties,
        "Required": _list(schema, "required"),
    }
    in_json = {
        "anyOf": options or None,
        "type": names or None,
        "items": fields["Items"],
        "description": fields["Description"] or None,
        "enum": fields["Enum"] or None,
        # Ollama sorts a tool's parameters by name, but keeps the order of the properties inside one.
        "properties": None if properties is None else _struct(**properties),
        "required": fields["Required"] or None,
    }
    return Struct({**fields, "ToTypeScriptType": " | ".join(typescript) or "any"}, _stated(in_json))


def _list(schema: JsonObject, keyword: str) -> list[Json] | Slice:
    listed = schema.get(keyword)
    return listed if isinstance(listed, list) else Slice(())


def _stated(members: JsonObject) -> JsonObject:
    return {key: value for key, value in members.items() if value is not None}


def _struct(**fields: Value) -> Struct:
    return Struct(fields, fields)
