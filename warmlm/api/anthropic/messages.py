"""Answers POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from warmlm.api.anthropic.blocks import Blocks, StreamEvents
from warmlm.api.anthropic.context_edits import Edited, apply_edits
from warmlm.api.anthropic.errors import error_body
from warmlm.api.anthropic.input import read_conversation
from warmlm.api.anthropic.threads import Threads
from warmlm.api.exchange import Exchange, new_id, truncation_notice
from warmlm.api.parse.conversation import chat_request, count_tokens, single
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import read_truncate
from warmlm.api.recall import CallMemory
from warmlm.httpcore import sse
from warmlm.httpcore.json_body import dump_json
from warmlm.inference.events import Call, Event, Failure, Finish, Reasoning, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ENDING_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")
# Only "summarized" shows the reasoning itself. A local model writes no updates or titles to show in its place.
_DISPLAYS = ("summarized", "omitted", "updates", "titles")


def count_message_tokens(fields: Fields, served: LoadedModel, calls: CallMemory) -> JsonObject:
    edited = _read_edited(fields, served, calls)
    tokens = count_tokens(served, edited.conversation)
    if "context_management" not in fields:
        return {"input_tokens": tokens}
    cleared = sum(edit["cleared_input_tokens"] for edit in edited.applied)
    return {"input_tokens": tokens, "context_management": {"original_input_tokens": tokens + cleared}}


class MessageExchange(Exchange):
    def __init__(self, fields: Fields, served: LoadedModel, calls: CallMemory, threads: Threads) -> None:
        fields = threads.resume(fields)
        self.stream = fields.flag("stream")
        cap = fields.integer("max_tokens", 0)  # 0 only warms the cache.
        thinking = fields.object("thinking")
        budget = thinking.integer("budget_tokens", 1)
        shows_thinking = thinking.one_of("display", _DISPLAYS, "summarized") == "summarized"
        edited = _read_edited(fields, served, calls)
        self.conversation = replace(edited.conversation, truncate=read_truncate(fields, served))
        request = chat_request(fields, served, self.conversation, "output_config.format", "stop_sequences")
        self.request = replace(single(fields, request), max_tokens=cap, thinking_budget=budget)

        self._calls = calls
        self._keep_thread = partial(threads.keep, fields)
        self._context = served.prompter.maximum + 1
        self._blocks = Blocks(shows_thinking=shows_thinking)
        self._edits = {"context_management": {"applied_edits": edited.applied}} if edited.applied else {}
        self._message: dict[str, Json] = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": served.name,
            "content": self._blocks.content,
            **dict.fromkeys(_ENDING_FIELDS),
            "usage": _usage(prompt=len(request.prompts[0].tokens)),
            **truncation_notice(request),
        }

    def whole(self, events: list[Event]) -> JsonObject:
        for event in events:
            list(self._apply(event))
        return self._message | self._edits

    def opening(self) -> Iterator[bytes]:
        yield _frame({"type": "message_start", "message": self._message})

    def translate(self, event: Event) -> Iterator[bytes]:
        return map(_frame, self._apply(event))

    def heartbeat(self) -> bytes:
        return _frame({"type": "ping"})

    def _apply(self, event: Event) -> StreamEvents:
        """Add an event to the message, and yield what a stream would say of it."""
        match event:
            case Text(text=text):
                yield from self._blocks.add_text(text)
            case Reasoning(text=text):
                yield from self._blocks.add_thinking(text)
            case Call():
                yield from self._blocks.add_call(event, self._calls.remember(event, "toolu_"))
            case Finish(reason=reason, stop=stop):
                yield from self._blocks.close()
                self._message["stop_reason"] = _STOP_REASONS[reason]
                if reason == "stop" and stop in self.request.stop:
                    self._message |= {"stop_reason": "stop_sequence", "stop_sequence": stop}
            case Usage():
                yield from self._conclude(event)
            case Failure(error):
                yield error_body(error)

    def _conclude(self, usage: Usage) -> StreamEvents:
        filled_context = usage.prompt_tokens + usage.completion_tokens >= self._context
        reached_cap = usage.completion_tokens == self.request.max_tokens
        if self._message["stop_reason"] == "max_tokens" and filled_context and not reached_cap:
            self._message["stop_reason"] = "model_context_window_exceeded"
        self._message["usage"] = _usage(
            usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens
        )
        self._keep_thread(self._message)
        delta = {name: self._message[name] for name in _ENDING_FIELDS}
        yield {"type": "message_delta", "delta": delta, "usage": self._message["usage"], **self._edits}
        yield {"type": "message_stop"}


def _read_edited(fields: Fields, served: LoadedModel, calls: CallMemory) -> Edited:
    refuse_unsupported("messages", fields)
    conversation = calls.recall(read_conversation(fields, served))
    return apply_edits(fields, conversation, partial(count_tokens, served))


def _frame(data: JsonObject) -> bytes:
    return sse.event(dump_json(data), data["type"])


def _usage(prompt: int, cached: int = 0, output: int = 0, thinking: int = 0) -> JsonObject:
    """Spell the counts of tokens. In this dialect, the three counts of input do not overlap."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": thinking},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
    }
