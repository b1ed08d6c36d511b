"""Anthropic's POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from warmlm.api.openai.exchange import new_id
from warmlm.api.parse.content import (
    Part,
    message_of,
    read_arguments,
    read_content,
    read_part,
    read_text,
    read_tool_result,
)
from warmlm.api.parse.conversation import (
    MAX_TOOLS,
    arguments_text,
    chat_request,
    in_deltas,
    read_schema,
    read_tool,
    read_variables,
    single,
    with_tools,
)
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_MESSAGES, MAX_PARTS
from warmlm.chat.messages import Conversation, Message, ToolCall, join_parts
from warmlm.errors import ContextOverflow, RequestError
from warmlm.httpcore import sse
from warmlm.httpcore.json_body import dump_json
from warmlm.inference.events import Call, Event, Failure, Finish, Reasoning, Text, Usage
from warmlm.inference.served import ServedModel

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ENDING = ("stop_reason", "stop_sequence", "stop_details", "container")
_MODES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def count_tokens(fields: Fields, served: ServedModel) -> dict[str, Any]:
    """Also for a conversation that does not fit: agents ask in order to find that out."""
    try:
        return {"input_tokens": len(served.prompter.chat(_read_conversation(fields, served)).tokens)}
    except ContextOverflow as overflow:
        return {"input_tokens": overflow.tokens}


def _read_conversation(fields: Fields, served: ServedModel) -> Conversation:
    images = ImageReader(served)
    messages = [each for message in fields.objects("messages", MAX_MESSAGES) for each in _read_message(message, images)]
    if not messages:
        fields.invalid("messages", "a list of at least one message")
    if system := read_text(fields, "system"):
        messages.insert(0, Message("system", system))
    output, thinking = fields.object("output_config"), fields.object("thinking").string("type")
    conversation = Conversation(
        tuple(messages),
        read_variables(fields, output.string("effort"), None if thinking is None else thinking != "disabled"),
        schema=read_schema(output.object("format") if "format" in output else fields.object("output_format")),
        continues=messages[-1].role == "assistant" and not messages[-1].tool_calls,
    )
    # A tool with no schema is one that Anthropic's own servers run or define.
    own = [
        tool
        for tool in fields.objects("tools", MAX_TOOLS)
        if "input_schema" in tool or tool.get("type") in (None, "custom")
    ]
    choice = fields.object("tool_choice")
    kind = choice.one_of("type", _MODES, "auto")
    names = [choice.required_string("name")] if kind == "tool" else None
    parallel = not (choice.flag("disable_parallel_tool_use") or names)
    return with_tools(
        conversation, [read_tool(tool, "input_schema") for tool in own], _MODES[kind], names, parallel=parallel
    )


def _read_message(fields: Fields, images: ImageReader) -> Iterator[Message]:
    """A user's message becomes several when it carries the results of calls."""
    role: Any = fields.one_of("role", ("user", "assistant", "system"))
    if not isinstance(fields.get("content"), list):
        yield message_of(role, read_content(fields, "content", images))
        return
    parts: list[Part] = []
    thoughts, calls, has_results = [], [], False
    for block in fields.objects("content", MAX_PARTS):
        match block.string("type"):
            case "tool_use":
                calls.append(
                    ToolCall(block.string("id") or "", block.required_string("name"), read_arguments(block, "input"))
                )
            case "tool_result":
                result = message_of(
                    "tool", read_tool_result(block, "content", images), tool_call_id=block.string("tool_use_id")
                )
                has_results = True
                yield replace(result, content="Error: " * block.flag("is_error") + result.content)
            case "thinking":
                thoughts.append(block.required_string("thinking"))
            case "document" if block.object("source").get("type") == "text":
                parts.append(block.object("source").required_string("data"))
            case "redacted_thinking":
                pass
            case _:
                parts.append(read_part(block, images))
    if parts or not has_results:
        yield message_of(role, parts, reasoning=join_parts(thoughts) or None, tool_calls=tuple(calls))


class MessageExchange:
    refusal: RequestError | None = None

    def __init__(self, fields: Fields, served: ServedModel) -> None:
        self.stream = fields.flag("stream")
        cap, budget = fields.integer("max_tokens", 1), fields.object("thinking").integer("budget_tokens", 1)
        request = chat_request(
            fields, served, _read_conversation(fields, served), "output_config.format", "stop_sequences"
        )
        self.request = replace(single(fields, request), max_tokens=cap, thinking_budget=budget)
        self._blocks: list[dict[str, Any]] = []
        self._open: str | None = None  # the type of the last block, until it is closed
        self._message: dict[str, Any] = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.name,
            "content": [],
            **dict.fromkeys(_ENDING),
            "usage": _usage(len(request.prompts[0].tokens), 0),
        }

    def opening(self) -> Iterator[bytes]:
        yield _event({"type": "message_start", "message": self._message})

    def heartbeat(self) -> bytes:
        return _event({"type": "ping"})

    def translate(self, event: Event) -> Iterator[bytes]:
        return map(_event, self._events(event))

    def whole(self, events: list[Event]) -> dict[str, Any]:
        for event in events:
            list(self._events(event))
        return self._message | {"content": self._blocks}

    def _events(self, event: Event) -> Iterator[dict[str, Any]]:
        match event:
            case Text(text=text):
                yield from self._extend({"type": "text", "text": "", "citations": None}, text)
            case Reasoning(text=text):
                yield from self._extend({"type": "thinking", "thinking": "", "signature": ""}, text)
            case Call(name=name, arguments=arguments):
                block = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
                yield from self._start(block | {"caller": {"type": "direct"}})
                self._blocks[-1]["input"] = arguments
                for piece in in_deltas(arguments_text(arguments)):
                    yield self._delta({"type": "input_json_delta", "partial_json": piece})
            case Finish(reason=reason, stop=stop):
                yield from self._stop()
                stop = stop if reason == "stop" and stop in self.request.stop else None
                self._message |= {
                    "stop_reason": "stop_sequence" if stop else _STOP_REASONS[reason],
                    "stop_sequence": stop,
                }
            case Usage():
                self._message["usage"] = _usage(
                    event.prompt_tokens, event.cached_tokens, event.completion_tokens, event.reasoning_tokens
                )
                delta = {name: self._message[name] for name in _ENDING}
                yield {"type": "message_delta", "delta": delta, "usage": self._message["usage"]}
                yield {"type": "message_stop"}
            case Failure(error):
                yield error_body(error)

    def _extend(self, empty: dict[str, Any], text: str) -> Iterator[dict[str, Any]]:
        if self._open != (kind := empty["type"]):
            yield from self._start(empty)
        self._blocks[-1][kind] += text
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _start(self, block: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield from self._stop()
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        self._blocks.append(dict(block))
        self._open = block["type"]

    def _stop(self) -> Iterator[dict[str, Any]]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": ""})
        if self._open:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}
        self._open = None

    def _delta(self, delta: dict[str, Any]) -> dict[str, Any]:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}


def _event(data: dict[str, Any]) -> bytes:
    return sse.event(dump_json(data), data["type"])


def _usage(prompt: int, cached: int, output: int = 0, thinking: int = 0) -> dict[str, Any]:
    """The three input counts don't overlap."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": thinking},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
    }
