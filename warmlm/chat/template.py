"""Renders a conversation with the model's chat template, bending it to what that template accepts."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from warmlm.chat.call_formats import DESCRIBED, HARMONY, CallFormat, as_function, formats_for
from warmlm.chat.messages import IMAGE, Conversation, Message, Tool, ToolCall, join_parts
from warmlm.chat.reply import ReplyFormat, ReplySplitter
from warmlm.chat.templates.jinja import JinjaRenderer
from warmlm.errors import RequestError, one_line

# For a model with no template. A reply's own leading space is kept, so that the next turn matches the cache.
FALLBACK = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ m.role | capitalize }}:{{ '' if m.content[:1].isspace() else ' ' }}{{ m.content }}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
FALLBACK_STOPS = ("\n\nUser:", "\nUser:")

# Small models need the example, and the last line: without them they call again, or repeat the result's markup.
_TOOLS_DESCRIBED = """Answer in plain words when you can. When you need one of these functions, call it:
<tools>
{tools}
</tools>

For example, if there were a function get_time:
User: What time is it in Rome?
Assistant: <tool_call>
{{"name": "get_time", "arguments": {{"city": "Rome"}}}}
</tool_call>
User: The result of get_time is: 14:05
Assistant: It is 14:05 in Rome.
User: Thanks! What is the capital of Spain?
Assistant: The capital of Spain is Madrid."""
_RESULT = "The result of {name} is: {content}\n\n"
_AFTER_RESULTS = "If that is all you need, tell me the answer in a sentence."

# Claude Code starts its system prompt with a line that is new in each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")

Render = Callable[..., str]  # takes messages as dicts, and the template's variables by name


class Template:
    def __init__(self, render: Render, source: str, reserved: Iterable[str] = ("chat_template",)) -> None:
        """`reserved` are the names that `render` would take as options, and not pass to the template."""
        self.source = source
        self._render, self._reserved = render, {*reserved, "messages", "tools"}
        system, user, reply = Message("system", "<1>"), Message("user", "<2>"), Message("assistant", "<3>")
        self._wants_parts = False
        if not self._shows([user], "<2>"):  # some templates for images take only lists of parts
            self._wants_parts = True
            self._wants_parts = self._shows([user], "<2>")
        self._takes_system = self._shows([system, user], "<1>")
        self._takes_late_system = self._shows([user, reply, system, Message("user", "<4>")], "<3>", "<1>", "<4>")
        self._takes_developer = "developer" in source and self._shows([Message("developer", "<1>"), user], "<1>")
        self.call_format = next(filter(self._writes, formats_for(source)), DESCRIBED)

    @classmethod
    def from_jinja(cls, source: str | Mapping[str, str] | None, special_tokens: Mapping[str, Any]) -> "Template":
        """Takes a tokenizer's `chat_template` and `special_tokens_map`. Raises ValueError if the template is bad."""
        sources = source if isinstance(source, Mapping) else {"default": FALLBACK if source is None else source}
        text = "".join(sources.values())
        if not text.strip():
            raise ValueError("it is empty")
        try:
            return cls(JinjaRenderer(sources, special_tokens), text)
        except Exception as error:
            raise ValueError(one_line(error)) from None

    def apply(self, conversation: Conversation, *, generation_prompt: bool = True) -> str:
        return self.render(conversation, self.call_format, generation_prompt=generation_prompt)

    def render(self, conversation: Conversation, calls: CallFormat, *, generation_prompt: bool = True) -> str:
        """`calls` is `call_format`, or `DESCRIBED` to keep the tools away from the template."""
        if clash := self._reserved & conversation.variables.keys():
            raise RequestError(f"chat_template_kwargs can't set {min(clash)}", "chat_template_kwargs")
        messages, tools = list(_numbered(_without_billing(conversation.messages), calls)), conversation.tools
        if calls is DESCRIBED:
            messages, tools = _described(messages, tools), ()
        messages = self._with_known_roles(messages)
        try:
            try:
                return self._apply(messages, tools, conversation.variables, generation_prompt)
            except Exception:  # many templates want the roles to alternate
                return self._apply(_merge_neighbours(messages), tools, conversation.variables, generation_prompt)
        except Exception as error:
            message = f"the model's chat template refused the messages: {one_line(error)}"
            raise RequestError(message, "messages") from None

    def _apply(self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any], opens: bool) -> str:
        options = {"tools": [as_function(tool) for tool in tools]} if tools else {}
        listed = [_as_dict(each, self._wants_parts) for each in messages]
        return self._render(listed, add_generation_prompt=opens, **options, **variables)

    def _probe(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._apply(messages, tools, {}, True)
        except Exception:
            return ""

    def _shows(self, messages: list[Message], *texts: str) -> bool:
        """Whether the template renders these texts, in this order. Some drop or move what they don't expect."""
        return bool(re.search(".*".join(texts), self._probe(messages), re.DOTALL))

    def _writes(self, calls: CallFormat) -> bool:
        """Whether the template shows tools and results, and writes a call that `calls` reads back."""
        properties = {"city": {"type": "string", "description": "c"}, "days": {"type": "integer", "description": "d"}}
        tool = Tool("probe", "<1>", {"type": "object", "properties": properties, "required": ["city"]})
        call = ToolCall("a", "probe", {"city": "Oslo", "days": 3})
        messages = [
            Message("user", "<2>"),
            Message("assistant", tool_calls=(call,)),
            Message("tool", "<3>", tool_call_id="a"),
        ]
        text = self._probe(list(_numbered(messages, calls)), [tool])
        if not re.search("<2>.*Oslo.*<3>", text, re.DOTALL) or not re.search(r"<1>|\\u003c1", text):
            return False
        written = text[text.rindex("<2>") : text.index("<3>")]
        if calls is HARMONY:
            return True
        start = written.rfind(calls.start or '{"name"', 0, written.index("Oslo"))
        # Without a closing marker, a call ends with its last bracket.
        end = len(written) if calls.end else written.rfind("}") + 1
        splitter = ReplySplitter(ReplyFormat(calls=calls, tools=(tool,), bare_calls=calls.bare))
        parts = [*splitter.feed(written[start:end]), *splitter.finish(cut_off=False)] if start >= 0 else []
        return parts[:1] == [replace(call, id="")]

    def _with_known_roles(self, messages: Iterable[Message]) -> list[Message]:
        adapted: list[Message] = []
        for message in messages:
            if message.role == "developer" and (adapted or not self._takes_developer):
                message = replace(message, role="system")
            if message.role == "system":
                if len(adapted) == 1 and adapted[0].role in ("system", "developer") and not self._takes_late_system:
                    message = replace(adapted[0], content=join_parts([adapted.pop().content, message.content]))
                elif not (self._takes_late_system if adapted else self._takes_system):
                    message = Message("user", message.content)  # left in its place: moving it would wipe the cache
            adapted.append(message)
        return adapted


def _without_billing(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role not in ("system", "developer") or not _BILLING_LINE.match(message.content):
            yield message
        elif content := _BILLING_LINE.sub("", message.content):
            yield replace(message, content=content)


def _numbered(messages: Iterable[Message], calls: CallFormat) -> Iterator[Message]:
    """Gives calls the ids that the template wants. Clients' own would also make each dialect's prompt differ."""
    renamed: dict[str | None, ToolCall] = {}
    indexes = count()
    for message in messages:
        numbered = []
        for call in message.tool_calls:
            renamed[call.id] = replace(call, id=calls.call_id.format(name=call.name, index=next(indexes)))
            numbered.append(renamed[call.id])
        if message.role == "tool" and (answered := renamed.get(message.tool_call_id)):
            message = replace(message, name=answered.name, tool_call_id=answered.id)
        yield replace(message, tool_calls=tuple(numbered))


def _described(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """The tools, calls and results as text, in roles that every template has."""
    plain: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            earlier = plain.pop().content.removesuffix(_AFTER_RESULTS) if previous and previous.role == "tool" else ""
            result = _RESULT.format(name=message.name or "the call", content=message.content)
            plain.append(Message("user", earlier + result + _AFTER_RESULTS))
            continue
        calls = [
            json.dumps({"name": each.name, "arguments": each.arguments}, ensure_ascii=False)
            for each in message.tool_calls
        ]
        texts = [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        plain.append(replace(message, content="\n".join(filter(None, texts)), tool_calls=()))
    if not tools:
        return plain
    listed = "\n".join(json.dumps(as_function(tool), ensure_ascii=False) for tool in tools)
    system = (
        plain.pop(0)
        if plain and plain[0].role in ("system", "developer")
        else Message("system", "You are a helpful assistant.")
    )
    return [replace(system, content=join_parts([system.content, _TOOLS_DESCRIBED.format(tools=listed)])), *plain]


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].role == message.role != "tool":
            last = merged.pop()
            content = join_parts([last.content, message.content])
            message = replace(last, content=content, tool_calls=last.tool_calls + message.tool_calls)
        merged.append(message)
    return merged


def _as_dict(message: Message, as_parts: bool) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        # gpt-oss's name for it. Its template refuses a call that has both this and content.
        "thinking": None if calls and message.content else message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    content = _parts(message.content) if as_parts or IMAGE in message.content else message.content
    return {"role": message.role, "content": content, **{key: each for key, each in optional.items() if each}}


def _parts(content: str) -> list[dict[str, str]]:
    """The blank line that joins two parts is dropped beside an image, where the template decides the spacing."""
    pieces = [piece for piece in re.split(f"(?:\n\n)?({IMAGE})(?:\n\n)?", content) if piece] or [""]
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
