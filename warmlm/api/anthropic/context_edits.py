"""Applies the edits in a request's `context_management`, which clear old thinking and old tool results."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from warmlm.api.parse.field_rules import undated
from warmlm.api.parse.fields import Fields
from warmlm.chat.messages import Conversation, Message, ToolCall
from warmlm.json_types import JsonObject

MAX_EDITS = 8  # Each edit that applies costs a count of the prompt's tokens.
_CLEARED = "[This result was cleared to save room.]"
# Anthropic's defaults.
_TRIGGER_TOKENS = 100_000
_KEPT_TOOL_USES = 3
_KEPT_THINKING_TURNS = 1

_Counter = Callable[[Conversation], int]


@dataclass(frozen=True)
class Edited:
    conversation: Conversation
    applied: list[JsonObject]  # a report for each edit that changed something


def apply_edits(fields: Fields, conversation: Conversation, count_tokens: _Counter) -> Edited:
    applied: list[JsonObject] = []
    for edit in fields.object("context_management").objects("edits", MAX_EDITS):
        kind = edit.required_string("type")
        if undated(kind) == "clear_thinking":
            edited, counts = _clear_thinking(edit, conversation)
        elif undated(kind) == "clear_tool_uses":
            edited, counts = _clear_tool_uses(edit, conversation, count_tokens)
        else:
            edit.invalid("type", "clear_thinking_20251015 or clear_tool_uses_20250919")
        least = edit.object("clear_at_least").integer("value", 0) or 0
        if not any(counts.values()):
            continue
        saved = max(0, count_tokens(conversation) - count_tokens(edited))
        if saved >= least:
            conversation = edited
            applied.append({"type": kind, "cleared_input_tokens": saved, **counts})
    return Edited(conversation, applied)


def _clear_thinking(edit: Fields, conversation: Conversation) -> tuple[Conversation, dict[str, int]]:
    """Keep reasoning in only the last `keep` turns that have it. Each user message starts a turn."""
    if edit.get("keep") == "all" or edit.object("keep").string("type") == "all":
        return conversation, {}
    keep = edit.object("keep").integer("value", 1) or _KEPT_THINKING_TURNS
    turns: list[list[int]] = [[]]  # for each, the indexes of its messages that have reasoning
    for index, message in enumerate(conversation.messages):
        if message.role == "user":
            turns.append([])
        elif message.reasoning:
            turns[-1].append(index)
    cleared = [turn for turn in turns if turn][:-keep]
    messages = list(conversation.messages)
    for turn in cleared:
        for index in turn:
            messages[index] = replace(messages[index], reasoning=None)
    return replace(conversation, messages=tuple(messages)), {"cleared_thinking_turns": len(cleared)}


def _clear_tool_uses(
    edit: Fields, conversation: Conversation, count_tokens: _Counter
) -> tuple[Conversation, dict[str, int]]:
    """Past the trigger's threshold, replace the results of all but the last `keep` calls with a note."""
    calls = [call for message in conversation.messages for call in message.tool_calls]
    keep = edit.object("keep").integer("value", 0)
    keep = _KEPT_TOOL_USES if keep is None else keep
    excluded = set(edit.strings("exclude_tools"))
    candidates = [call for call in calls if call.name not in excluded]
    cleared = candidates[: max(0, len(candidates) - keep)]
    emptied = _calls_to_empty(edit, cleared)

    trigger = edit.object("trigger")
    by_uses = trigger.one_of("type", ("input_tokens", "tool_uses"), "input_tokens") == "tool_uses"
    threshold = trigger.integer("value", 1) or _TRIGGER_TOKENS
    if not cleared or (len(calls) if by_uses else count_tokens(conversation)) <= threshold:
        return conversation, {}
    cleared_ids = {call.id for call in cleared}
    messages = tuple(_cleared(message, cleared_ids, emptied) for message in conversation.messages)
    return replace(conversation, messages=messages), {"cleared_tool_uses": len(cleared)}


def _calls_to_empty(edit: Fields, cleared: list[ToolCall]) -> set[str]:
    """Return the ids of the cleared calls that lose their arguments too."""
    if isinstance(edit.get("clear_tool_inputs"), bool):
        return {call.id for call in cleared} if edit.flag("clear_tool_inputs") else set()
    names = set(edit.strings("clear_tool_inputs"))
    return {call.id for call in cleared if call.name in names}


def _cleared(message: Message, cleared_ids: set[str], emptied_ids: set[str]) -> Message:
    if message.tool_call_id in cleared_ids:
        return replace(message, content=_CLEARED, images=())
    calls = [ToolCall(call.id, call.name, {}) if call.id in emptied_ids else call for call in message.tool_calls]
    return replace(message, tool_calls=tuple(calls))
