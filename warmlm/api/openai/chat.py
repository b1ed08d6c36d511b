"""POST /v1/chat/completions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from warmlm.api.openai.exchange import OpenAIExchange, new_id, token_logprobs
from warmlm.api.parse.content import message_of, read_arguments, read_content, read_tool_result
from warmlm.api.parse.conversation import (
    MAX_TOOLS,
    arguments_text,
    chat_request,
    in_deltas,
    read_openai_tool_choice,
    read_schema,
    read_tool,
    read_variables,
    with_tools,
)
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_MESSAGES, MAX_PARTS, MAX_TOP_LOGPROBS
from warmlm.chat.messages import Conversation, Message, Role, Tool, ToolCall
from warmlm.inference.events import Call, Event, Finish, Logprob, Reasoning, Text
from warmlm.inference.served import ServedModel

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_conversation(fields: Fields, images: ImageReader) -> Conversation:
    messages = tuple(_read_message(each, images) for each in fields.objects("messages", MAX_MESSAGES))
    if not messages:
        fields.invalid("messages", "a list of at least one message")
    last = messages[-1]
    continues = fields.flag(
        "continue_final_message",
        last.role == "assistant" and not last.tool_calls and not fields.flag("add_generation_prompt"),
    )
    if continues and (last.role != "assistant" or last.tool_calls):
        fields.refuse("continue_final_message", "needs the last message to be the assistant's, without tool calls")
    if not continues and not fields.flag("add_generation_prompt", True):
        fields.refuse("add_generation_prompt", "can be false only when the last message is continued")
    variables = read_variables(fields, fields.string("reasoning_effort"))
    conversation = Conversation(
        messages, variables, schema=read_schema(fields.object("response_format")), continues=continues
    )
    tools = [_read_tool(tool) for tool in fields.objects("tools", MAX_TOOLS)]
    mode, names, named = read_openai_tool_choice(fields)
    return with_tools(conversation, tools, mode, names, parallel=fields.flag("parallel_tool_calls", True) and not named)


def _read_tool(fields: Fields) -> Tool:
    fields.one_of("type", ("function",), "function")
    return read_tool(fields.object("function", required=True), "parameters")


def _read_message(fields: Fields, images: ImageReader) -> Message:
    calls = []
    for call in fields.objects("tool_calls", MAX_PARTS):
        function = call.object("function", required=True)
        calls.append(
            ToolCall(call.string("id") or "", function.required_string("name"), read_arguments(function, "arguments"))
        )
    return message_of(
        cast(Role, fields.one_of("role", _ROLES)),
        (read_tool_result if fields.get("role") == "tool" else read_content)(fields, "content", images),
        name=fields.string("name"),
        reasoning=fields.string("reasoning_content") or fields.string("reasoning"),
        tool_calls=tuple(calls),
        tool_call_id=fields.string("tool_call_id"),
    )


class ChatExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Fields, served: ServedModel) -> None:
        super().__init__(fields, served)
        top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
        if top and not fields.flag("logprobs"):
            fields.refuse("top_logprobs", "needs logprobs to be true")
        caps = [fields.integer(name, 1) for name in ("max_completion_tokens", "max_tokens")]
        request = chat_request(fields, served, read_conversation(fields, ImageReader(served)), "response_format")
        self.request = replace(
            request, max_tokens=caps[0] or caps[1], top_logprobs=(top or 0) if fields.flag("logprobs") else None
        )

    def opening(self) -> Iterator[bytes]:
        for choice in self.choices:
            yield self.chunk([self.silence(choice) | {"delta": {"role": "assistant", "content": ""}}])

    def silence(self, choice: int) -> dict[str, Any]:
        return {"index": choice, "delta": {}, "logprobs": None, "finish_reason": None}

    def translate(self, event: Event) -> Iterator[bytes]:
        if not isinstance(event, Call):
            yield from super().translate(event)
            return
        pieces = ({"function": {"arguments": piece}} for piece in in_deltas(arguments_text(event.arguments)))
        for call in (_call(event.name, ""), *pieces):
            yield self.chunk([self.silence(event.choice) | {"delta": {"tool_calls": [{"index": event.index, **call}]}}])

    def delta(self, event: Event) -> dict[str, Any] | None:
        match event:
            case Text(choice, text, logprobs):
                return self.silence(choice) | {"delta": {"content": text}, "logprobs": self._logprobs(logprobs)}
            case Reasoning(choice, text):
                return self.silence(choice) | {"delta": {"reasoning_content": text}}
            case Finish(choice, reason):
                return self.silence(choice) | {"finish_reason": reason}
        return None

    def collect(self, choice: int, events: list[Event]) -> dict[str, Any]:
        texts = [event for event in events if isinstance(event, Text)]
        message: dict[str, Any] = {
            "role": "assistant",
            "content": "".join(each.text for each in texts),
            "refusal": None,
            "annotations": [],
        }
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning_content"] = reasoning
        if calls := [_call(event.name, arguments_text(event.arguments)) for event in events if isinstance(event, Call)]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {
            "index": choice,
            "message": message,
            "logprobs": self._logprobs(logprob for each in texts for logprob in each.logprobs),
            "finish_reason": next(event.reason for event in events if isinstance(event, Finish)),
        }

    def _logprobs(self, logprobs: Iterable[Logprob]) -> dict[str, Any] | None:
        if self.request.top_logprobs is None:
            return None
        return {"content": token_logprobs(self._vocabulary, logprobs), "refusal": None}


def _call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}
