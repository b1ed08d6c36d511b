"""Holds what the built-in prompt formats share: the conversation that they are given, and ways to read it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from warmlm.chat.formats.calls import CALL_FORMATS
from warmlm.chat.formats.reasoning import THINK
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.messages import Message, ToolCall
from warmlm.chat.templates.limits import join_within_limit
from warmlm.json_types import Json, JsonObject

_CALL_FORMATS = {form.name: form for form in CALL_FORMATS}
_EXAMPLE = ToolCall("", "function_name", {"first_parameter": "its value", "second_parameter": "its value"})


@dataclass(frozen=True)
class Chat:
    system: str | None  # the system prompt, if the conversation begins with one
    messages: list[Message]  # all the others
    tools: Sequence[JsonObject]
    variables: JsonObject
    opens_reply: bool

    def turns(self) -> Iterator[tuple[list[Message], bool]]:
        """Yields each message, or run of tool results, and whether it comes after the user's last message."""
        last_question = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=-1)
        position = 0
        for role, run in groupby(self.messages, key=lambda message: message.role):
            for turn in [list(run)] if role == "tool" else [[message] for message in run]:
                yield turn, position > last_question
                position += len(turn)


@dataclass(frozen=True)
class PromptFormat:
    write: Callable[[Chat], Iterable[str]]
    # The format's variable names and control tokens. A Jinja template's source is searched for these, to learn which
    # variables to set, how the model reasons and which tokens to escape. A built-in format has no source to search.
    words: str

    def render(self, messages: list[JsonObject], /, **variables: Json) -> str:
        read = [_message(each) for each in messages]
        system = read.pop(0).content if read and read[0].role in ("system", "developer") else None
        chat = Chat(system, read, variables.get("tools") or (), variables, bool(variables.get("add_generation_prompt")))
        return join_within_limit(self.write(chat))


def _message(fields: JsonObject) -> Message:
    if not isinstance(fields["content"], str):
        raise ValueError("it takes only text")
    calls = tuple(ToolCall(call["id"], **call["function"]) for call in fields.get("tool_calls", ()))
    return Message(fields["role"], fields["content"], fields.get("name"), fields.get("reasoning_content"), calls)


def as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: Json) -> str:
    """Writes a list or an object as JSON, and any other value as Python prints it, such as `True`."""
    return as_json(value) if isinstance(value, Mapping | list) else str(value)


def calls_in(format_name: str, calls: Sequence[ToolCall]) -> str:
    return write_calls(_CALL_FORMATS[format_name], calls)


def tool_instructions(definitions: Iterable[str], format_name: str) -> str:
    """Lists tools in prose. The markup is the family's, but the sentences are ours, and not those of its training."""
    listed = "\n".join(["<tools>", *definitions, "</tools>"])
    return (
        f"# Tools\n\nThese functions are available to you:\n\n{listed}\n\n"
        "Answer directly when none of them helps. To call one, give all its required parameters, "
        f"and end your reply with this markup:\n\n{calls_in(format_name, [_EXAMPLE])}"
    )


def chatml(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def with_reasoning_apart(reply: Message) -> Message:
    """Moves reasoning out of a reply's content, where some clients send it back."""
    if reply.reasoning or THINK.end not in reply.content:
        return reply
    reasoning = reply.content.partition(THINK.end)[0].rpartition(THINK.start)[2]
    return replace(reply, reasoning=reasoning.strip("\n"), content=reply.content.rpartition(THINK.end)[2].lstrip("\n"))
