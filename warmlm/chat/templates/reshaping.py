"""Rewrites a history into shapes that templates take. Each function is linear in the number of messages."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, groupby, takewhile

from warmlm.chat.formats.description import CallFormat
from warmlm.chat.messages import SYSTEM_ROLES, Message, ToolCall, join_parts, system_length
from warmlm.chat.templates.traits import Traits

_FIRST_QUESTION = Message("user", "Go on.")


def numbered(messages: Iterable[Message], form: CallFormat) -> Iterator[Message]:
    """Replaces the client's call ids with those that the template expects, so every dialect gives the same prompt."""
    renamed: dict[str | None, ToolCall] = {}
    indexes = count()
    for message in messages:
        calls = []
        for call in message.tool_calls:
            renamed[call.id] = replace(call, id=form.call_id.format(name=call.name, index=next(indexes)))
            calls.append(renamed[call.id])
        if message.role == "tool" and message.tool_call_id in renamed:
            answered = renamed[message.tool_call_id]
            yield replace(message, name=answered.name, tool_call_id=answered.id)
        else:
            yield replace(message, tool_calls=tuple(calls)) if calls else message


def opened_by_user(messages: list[Message], traits: Traits) -> list[Message]:
    """Adds a first message from the user, where the template needs one. An agent's compaction may have left none."""
    start = system_length(messages)
    before_user = list(takewhile(lambda message: message.role != "user", messages[start:]))
    has_calls = any(message.tool_calls or message.role == "tool" for message in before_user)
    is_taken = traits.takes_reply_first and (traits.takes_calls_first or not has_calls)
    if not before_user or is_taken:
        return messages
    return [*messages[:start], _FIRST_QUESTION, *messages[start:]]


def with_known_roles(messages: Iterable[Message], traits: Traits) -> list[Message]:
    """Changes the role of each system or developer message that the template would refuse, drop or move."""
    adapted: list[Message] = []
    opening_parts: list[str] = []  # of system messages that are joined to the first
    for message in messages:
        if message.role == "developer" and (adapted or not traits.takes_developer):
            message = replace(message, role="system")
        if message.role == "system":
            if len(adapted) == 1 and adapted[0].role in SYSTEM_ROLES and not traits.takes_late_system:
                opening_parts.append(message.content)
                continue
            if not (traits.takes_late_system if adapted else traits.takes_system):
                message = Message("user", message.content)  # Moving it to the top would cost the prefix cache.
        adapted.append(message)
    if opening_parts:
        adapted[0] = replace(adapted[0], content=join_parts([adapted[0].content, *opening_parts]))
    return adapted


def with_known_turns(messages: list[Message], traits: Traits) -> list[Message]:
    """Reshapes the turns with calls that the template would refuse, or of which it would drop a part."""
    if not traits.takes_stray_results:
        messages = list(_without_stray_results(messages))
    if not traits.takes_text_beside_calls:
        messages = [_text_as_reasoning(message) for message in messages]
    if not traits.takes_text_beside_reasoning:
        messages = [_text_as_reasoning(message) if message.reasoning else message for message in messages]
    if not traits.takes_several_calls:
        messages = list(_one_call_a_turn(messages))
    if not traits.keeps_system_after_result:
        messages = _system_in_last_question(messages)
    return messages


def merged_neighbours(messages: Sequence[Message]) -> list[Message]:
    """Joins the messages that have the role of the one before, for a template that wants roles to alternate."""
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "tool" or len(run) == 1:
            merged += run
            continue
        calls = tuple(chain.from_iterable(message.tool_calls for message in run))
        merged.append(replace(run[0], content=join_parts(message.content for message in run), tool_calls=calls))
    return merged


def strict_exchanges(messages: Sequence[Message]) -> list[Message]:
    """Drops empty replies, and lets only the assistant follow a result."""
    said = [
        each for each in _without_stray_results(messages) if each.role != "assistant" or each.content or each.tool_calls
    ]
    shaped = merged_neighbours(said)
    folded: list[Message] = []
    for message in shaped:
        if message.role == "user" and folded and folded[-1].role == "tool":
            folded[-1] = replace(folded[-1], content=join_parts([folded[-1].content, message.content]))
        else:
            folded.append(message)
    return folded


def last_exchange(messages: Sequence[Message]) -> list[Message]:
    """Returns the last question, and the last reply to it with its results."""
    last_of = {message.role: index for index, message in enumerate(messages)}
    question = last_of.get("user", 0)
    reply = max(last_of.get("assistant", 0), question + 1)
    return [messages[question], *messages[reply:]]


def _without_stray_results(messages: Iterable[Message]) -> Iterator[Message]:
    """Turns a tool result into a user message if the client dropped its call from the history."""
    follows_calls = False
    for message in messages:
        if message.role == "assistant":
            follows_calls = bool(message.tool_calls)
        is_stray = message.role == "tool" and not follows_calls
        yield Message("user", message.content) if is_stray else message


def _text_as_reasoning(message: Message) -> Message:
    if not (message.tool_calls and message.content):
        return message
    return replace(message, content="", reasoning=join_parts([message.reasoning or "", message.content]))


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Turns several calls and their results into as many exchanges."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while position < len(messages) and messages[position].role == "tool":
            results.setdefault(messages[position].tool_call_id, []).append(messages[position])
            position += 1
        for index, call in enumerate(message.tool_calls):
            yield replace(message, tool_calls=(call,)) if index == 0 else Message("assistant", tool_calls=(call,))
            yield from results.pop(call.id, ())
        yield from chain.from_iterable(results.values())


def _system_in_last_question(messages: list[Message]) -> list[Message]:
    """Moves the system prompt into the last user message. Mistral Nemo's template drops it once a result follows."""
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    if not questions or messages[0].role != "system" or messages[-1].role == "user":
        return messages
    last = questions[-1]
    question = replace(messages[last], content=join_parts([messages[0].content, messages[last].content]))
    return [*messages[1:last], question, *messages[last + 1 :]]
