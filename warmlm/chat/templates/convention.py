"""Serialises messages and tools into the dicts and variables that one chat template expects."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from warmlm.chat.messages import IMAGE, Message, Tool, ToolCall, as_function
from warmlm.json_types import Json, JsonObject

Render = Callable[..., str]  # takes messages as dicts, and the template's variables by name

# The blank line that joins two parts is dropped beside an image, where the template decides the spacing.
_AROUND_IMAGE = re.compile(f"(?:\n\n)?({IMAGE})(?:\n\n)?")


@dataclass(frozen=True)
class Convention:
    """A template, and the form in which it expects its input. The defaults suit most templates."""

    render: Render
    content_as_parts: bool = False
    reasoning_as_part: bool = False
    needs_reasoning: bool = False  # whether each assistant message must have the field, even if it is empty
    needs_tools: bool = False  # whether there must be a list of tools, even if it is empty
    arguments_as_text: bool = False
    result_role: str = "tool"
    tools_variable: str = "tools"

    def apply(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: JsonObject, *, generation_prompt: bool
    ) -> str:
        listed = [self._message(message) for message in messages]
        all_variables = {**self._tool_variables(tools), **_copy(variables)}
        return self.render(listed, add_generation_prompt=generation_prompt, **all_variables)

    def _tool_variables(self, tools: Sequence[Tool]) -> JsonObject:
        functions = [_copy(as_function(tool)) for tool in tools]
        if self.tools_variable == "functions":  # FireFunction takes them as text, and always wants a date.
            text = json.dumps([each["function"] for each in functions], indent=4, ensure_ascii=False)
            return {"functions": text, "datetime": date.today().strftime("%b %d %Y")}
        return {self.tools_variable: functions} if functions or self.needs_tools else {}

    def _message(self, message: Message) -> JsonObject:
        fields: JsonObject = {
            "role": self.result_role if message.role == "tool" else message.role,
            "content": self._content(message),
        }
        optional = {
            "name": message.name,
            "tool_calls": [self._call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        }
        fields.update({key: value for key, value in optional.items() if value})
        if message.reasoning or (self.needs_reasoning and message.role == "assistant"):
            fields.update(dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning or ""))
        return fields

    def _content(self, message: Message) -> Json:
        has_reasoning_part = self.reasoning_as_part and bool(message.reasoning)
        if not (self.content_as_parts or has_reasoning_part or IMAGE in message.content):
            return message.content
        texts = [text for text in _AROUND_IMAGE.split(message.content) if text] or [""]
        parts = [{"type": "image"} if text == IMAGE else {"type": "text", "text": text} for text in texts]
        return [{"type": "thinking", "thinking": message.reasoning}, *parts] if has_reasoning_part else parts

    def _call(self, call: ToolCall) -> JsonObject:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else _copy(call.arguments)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _copy(value: Json) -> Json:
    """Copies lists and objects, since a template may change the lists that it is given."""
    if isinstance(value, Mapping):
        return {key: _copy(member) for key, member in value.items()}
    return [_copy(member) for member in value] if isinstance(value, list) else value
