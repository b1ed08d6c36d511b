"""Reads the items and tools of a Responses request."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from warmlm.api.openai.response_store import ResponseStore
from warmlm.api.parse.content import message_of, read_arguments, read_content, read_tool_result
from warmlm.api.parse.conversation import MAX_TOOLS, read_tool
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_PARTS
from warmlm.chat.messages import Message, Tool, ToolCall, join_parts

_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Offered:
    """A tool as the model sees it, and as the client named it."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool  # it takes free text, which the model gives as the argument `input`


def read_tools(fields: Fields, namespace: str | None = None) -> Iterator[Offered]:
    """Hosted tools, such as web search, are skipped: agents offer them to every server."""
    for each in fields.objects("tools", MAX_TOOLS):
        kind = each.required_string("type")
        if kind == "namespace" and namespace is None:
            yield from read_tools(each, read_tool(each, "parameters").name)
        elif kind in ("function", "custom"):
            tool = read_tool(each, "parameters")
            if kind == "custom":
                grammar = each.object("format").string("definition")
                described = join_parts(
                    [tool.description, f"The input follows this grammar:\n{grammar}" if grammar else ""]
                )
                tool = Tool(tool.name, described, _CUSTOM_PARAMETERS)
            yield Offered(replace(tool, name=_full_name(namespace, tool.name)), tool.name, namespace, kind == "custom")


def read_items(items: Iterable[Fields], store: ResponseStore, images: ImageReader) -> list[Message]:
    """The reasoning, text and calls of one turn are separate items, and become one message."""
    messages: list[Message] = []
    for item in items:
        if item.get("type") == "item_reference" or item.values.keys() == {"id"}:
            item = Fields(store.item(item.required_string("id")))
        if not (message := _read_item(item, images)):
            continue
        last = messages[-1] if messages else None
        if last and last.role == message.role == "assistant":
            reasoning = join_parts([last.reasoning or "", message.reasoning or ""]) or None
            content = join_parts([last.content, message.content])
            messages[-1] = Message(
                "assistant",
                content,
                None,
                reasoning,
                last.tool_calls + message.tool_calls,
                images=last.images + message.images,
            )
        else:
            messages.append(message)
    return messages


def _read_item(item: Fields, images: ImageReader) -> Message | None:
    match kind := item.string("type") or "message":
        case "message":
            role: Any = item.one_of("role", ("system", "developer", "user", "assistant"))
            return message_of(role, read_content(item, "content", images))
        case "function_call" | "custom_tool_call":
            name = _full_name(item.string("namespace"), item.required_string("name"))
            arguments = (
                read_arguments(item, "arguments")
                if kind == "function_call"
                else {"input": item.required_string("input")}
            )
            return Message("assistant", tool_calls=(ToolCall(item.required_string("call_id"), name, arguments),))
        case "function_call_output" | "custom_tool_call_output":
            return message_of(
                "tool", read_tool_result(item, "output", images), tool_call_id=item.required_string("call_id")
            )
        case "reasoning":
            parts = item.objects("content", MAX_PARTS) or item.objects("summary", MAX_PARTS)
            text = join_parts(part.required_string("text") for part in parts)
            return Message("assistant", reasoning=text) if text else None
    if kind.endswith(("_call", "_call_output")):  # of a hosted tool, from an earlier provider
        return None
    return item.invalid("type", "a message, a call, a call's output or reasoning")


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
