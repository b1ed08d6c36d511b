"""Reads the tools of a Responses request, and maps the names that the model sees to the client's own."""

from dataclasses import dataclass, replace

from warmlm.api.openai.responses.client_tools import CLIENT_TOOLS, read_client_tool
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.tools import MAX_TOOLS, ToolChoice, object_schema, read_tool, read_tool_name
from warmlm.chat.messages import Tool, join_parts

_CUSTOM_PARAMETERS = object_schema({"input": {"type": "string"}}, "input")


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    kind: str  # function, custom (which takes free text as the argument `input`), or one of `CLIENT_TOOLS`
    name: str
    namespace: str | None = None


class Toolbox:
    """The tools of one request, by the names that the model sees. Its input items may add to them."""

    def __init__(self, request: Fields) -> None:
        self._offered: dict[str, OfferedTool] = {}
        offered = [tool for fields in request.objects("tools", MAX_TOOLS) for tool in _read_entry(fields)]
        # Without a search that the client runs, the model could never find a deferred tool.
        can_search = any(each.kind == "tool_search" for each in offered)
        for each in offered:
            if each.tool.name in self._offered:
                request.refuse("tools", "has two of the same name")
            self._offered[each.tool.name] = each if can_search else _with_deferral(each, False)

    @property
    def tools(self) -> list[Tool]:
        return [each.tool for each in self._offered.values()]

    def find(self, name: str) -> OfferedTool | None:
        return self._offered.get(name)

    def add(self, entries: list[Fields], *, deferred: bool) -> tuple[str, ...]:
        """Add the tools that an input item defines, and return their names. An existing tool is not redefined."""
        names = []
        for fields in entries:
            for each in _read_entry(fields):
                self._offered.setdefault(each.tool.name, _with_deferral(each, deferred or each.tool.deferred))
                names.append(each.tool.name)
        return tuple(names)

    def names_for(self, reference: Fields) -> list[str]:
        """Return the names of the tools that a reference to a tool or a namespace stands for."""
        name = reference.string("name") or reference.required_string("type")
        if reference.string("type") == "namespace":
            return [full for full, each in self._offered.items() if each.namespace == name]
        return [full_name(reference.string("namespace"), name)]

    def resolve(self, choice: ToolChoice) -> ToolChoice:
        """Let a choice name a tool without its namespace."""
        if choice.names is None:
            return choice
        full_names = {each.name: full for full, each in self._offered.items() if each.name not in self._offered}
        return replace(choice, names=[full_names.get(name, name) for name in choice.names])


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _read_entry(fields: Fields, namespace: str | None = None) -> list[OfferedTool]:
    """Read one member of `tools`. Hosted tools, such as web search, are skipped: agents offer them everywhere."""
    kind = fields.required_string("type")
    if kind == "namespace" and namespace is None:
        name = read_tool_name(fields)
        members = [tool for member in fields.objects("tools", MAX_TOOLS) for tool in _read_entry(member, name)]
        return _with_preface(members, fields.string("description"))
    if kind in CLIENT_TOOLS:
        function = read_client_tool(fields, kind)
        return [OfferedTool(function, kind, kind)] if function else []
    if kind not in ("function", "custom"):
        return []
    tool = _read_custom_tool(fields) if kind == "custom" else read_tool(fields, "parameters")
    shown = replace(tool, name=full_name(namespace, tool.name), deferred=fields.flag("defer_loading"))
    return [OfferedTool(shown, kind, tool.name, namespace)]


def _read_custom_tool(fields: Fields) -> Tool:
    grammar = fields.object("format").string("definition")
    rules = f"The input follows this grammar:\n{grammar}" if grammar else ""
    return Tool(read_tool_name(fields), join_parts([fields.string("description") or "", rules]), _CUSTOM_PARAMETERS)


def _with_preface(members: list[OfferedTool], description: str | None) -> list[OfferedTool]:
    """Show a namespace's description once, before that of its first tool. Chat templates have no namespaces."""
    if not members or not description:
        return members
    first = members[0]
    preface = f"About the tools {full_name(first.namespace, '*')}: {description}"
    tool = replace(first.tool, description=join_parts([preface, first.tool.description]))
    return [replace(first, tool=tool), *members[1:]]


def _with_deferral(offered: OfferedTool, deferred: bool) -> OfferedTool:
    return replace(offered, tool=replace(offered.tool, deferred=deferred))
