"""Renders a conversation with the model's chat template, bending it to what that template accepts."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from warmlm.chat.messages import Conversation, Message, ToolCall, join_parts
from warmlm.errors import RequestError, one_line

# For a model with no template. A reply's own leading space is kept, so that the next turn matches the cache.
FALLBACK = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ m.role | capitalize }}:{{ '' if m.content[:1].isspace() else ' ' }}{{ m.content }}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
FALLBACK_STOPS = ("\n\nUser:", "\nUser:")

# Claude Code starts its system prompt with a line that is new in each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")

Render = Callable[..., str]  # takes messages as dicts, and the template's variables by name


class Template:
    def __init__(self, render: Render, source: str, reserved: Iterable[str]) -> None:
        """`reserved` are the names that `render` would take as options, and not pass to the template."""
        self.source = source
        self._render, self._reserved = render, {*reserved, "messages"}
        system, user, reply = Message("system", "<1>"), Message("user", "<2>"), Message("assistant", "<3>")
        call = Message("assistant", tool_calls=(ToolCall("a1b2c3d4e", "probe_4", {"key": "value"}),))
        result = Message("tool", "<5>", name="probe_4", tool_call_id="a1b2c3d4e")
        self._takes_system = self._shows([system, user], "<1>")
        self._takes_late_system = self._shows([user, reply, system, Message("user", "<6>")], "<3>", "<1>", "<6>")
        self._takes_developer = "developer" in source and self._shows([Message("developer", "<1>"), user], "<1>")
        self._takes_calls = self._shows([user, call, result], "probe_4", "<5>")

    def render(self, conversation: Conversation, *, generation_prompt: bool = True) -> str:
        if clash := self._reserved & conversation.variables.keys():
            raise RequestError(f"chat_template_kwargs can't set {min(clash)}", "chat_template_kwargs")
        messages = self._adapt(conversation.messages)
        try:
            try:
                return self._apply(messages, conversation.variables, generation_prompt)
            except Exception:  # many templates want the roles to alternate
                return self._apply(_merge_neighbours(messages), conversation.variables, generation_prompt)
        except Exception as error:
            raise RequestError(
                f"the model's chat template refused the messages: {one_line(error)}", "messages"
            ) from None

    def _apply(self, messages: list[Message], variables: Mapping[str, Any], generation_prompt: bool) -> str:
        return self._render([_as_dict(each) for each in messages], add_generation_prompt=generation_prompt, **variables)

    def _shows(self, messages: list[Message], *texts: str) -> bool:
        """Whether the template renders these texts, in this order. Some drop or move what they don't expect."""
        try:
            return bool(re.search(".*".join(texts), self._apply(messages, {}, True), re.DOTALL))
        except Exception:
            return False

    def _adapt(self, messages: Iterable[Message]) -> list[Message]:
        adapted: list[Message] = []
        names: dict[str | None, str] = {}
        for message in messages:
            names |= {call.id: call.name for call in message.tool_calls}
            if message.role == "developer" and (adapted or not self._takes_developer):
                message = replace(message, role="system")
            if message.role == "system":
                if not (content := _BILLING_LINE.sub("", message.content)) and message.content:
                    continue
                message = replace(message, content=content)
                if len(adapted) == 1 and adapted[0].role in ("system", "developer") and not self._takes_late_system:
                    adapted[0] = replace(adapted[0], content=join_parts([adapted[0].content, content]))
                    continue
                if not (self._takes_late_system if adapted else self._takes_system):
                    message = Message("user", content)  # left in its place: moving it would wipe the cache
            if message.role == "tool":
                message = replace(message, name=message.name or names.get(message.tool_call_id))
            adapted.append(message if self._takes_calls else _calls_as_text(message))
        return adapted


def _calls_as_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
    calls = [
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in message.tool_calls
    ]
    texts = [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return replace(message, content="\n".join(filter(None, texts)), tool_calls=())


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool":
            last = merged.pop()
            content = join_parts([last.content, message.content])
            message = replace(last, content=content, tool_calls=last.tool_calls + message.tool_calls)
        merged.append(message)
    return merged


def _as_dict(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": message.role,
        "content": message.content,
        **{key: value for key, value in optional.items() if value},
    }
