"""Answers POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from warmlm.api.anthropic.context_edits import Edited, apply_edits
from warmlm.api.anthropic.input import read_conversation
from warmlm.api.anthropic.threads import keep_thread, resume_thread
from warmlm.api.parse.conversation import chat_request, count_tokens, single
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import read_truncate
from warmlm.api.pipeline.exchange import TextExchange, arguments_text, in_deltas, truncation_notice
from warmlm.api.pipeline.recall import RecordStore, recall_calls, seal
from warmlm.api.pipeline.reply import CallPart, Part, PartEnd, PartStart, Passage, Reply, Update, new_id
from warmlm.errors import RequestError
from warmlm.httpcore import sse
from warmlm.httpcore.json_body import dump_json
from warmlm.inference.events import Call, Failure, Reasoning, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject

_ENDING_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")
# Only "summarized" shows the reasoning itself. A local model writes no updates or titles to show in its place.
_DISPLAYS = ("summarized", "omitted", "updates", "titles")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: RequestError) -> JsonObject:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def count_message_tokens(fields: Fields, model: LoadedModel, store: RecordStore) -> JsonObject:
    edited = _read_edited(fields, model, store)
    tokens = count_tokens(model, edited.conversation)
    if "context_management" not in fields:
        return {"input_tokens": tokens}
    cleared = sum(edit["cleared_input_tokens"] for edit in edited.applied)
    return {"input_tokens": tokens, "context_management": {"original_input_tokens": tokens + cleared}}


class MessageExchange(TextExchange):
    call_prefix = "toolu_"

    def __init__(self, fields: Fields, model: LoadedModel, store: RecordStore) -> None:
        fields = resume_thread(store, fields)
        self.stream = fields.flag("stream")
        cap = fields.integer("max_tokens", 0)  # 0 only warms the cache.
        thinking = fields.object("thinking")
        budget = thinking.integer("budget_tokens", 1)
        self._shows_thinking = thinking.one_of("display", _DISPLAYS, "summarized") == "summarized"
        edited = _read_edited(fields, model, store)
        self.conversation = replace(edited.conversation, truncate=read_truncate(fields, model))
        request = chat_request(fields, model, self.conversation, "output_config.format", "stop_sequences")
        self.request = replace(single(fields, request), max_tokens=cap, thinking_budget=budget)

        self._keep_thread = partial(keep_thread, store, fields)
        self._context = model.prompter.maximum + 1
        self._edits = {"context_management": {"applied_edits": edited.applied}} if edited.applied else {}
        self._message: JsonObject = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model.name,
            "content": [],
            **dict.fromkeys(_ENDING_FIELDS),
            "usage": _usage(prompt=len(request.prompts[0].tokens)),
            **truncation_notice(request),
        }

    def whole(self, reply: Reply) -> JsonObject:
        usage = reply.usage
        stop_reason = self._stop_reason(reply)
        message = self._message | {
            "content": list(map(self._block, reply.first.parts)),
            "stop_reason": stop_reason,
            "stop_sequence": reply.first.stop if stop_reason == "stop_sequence" else None,
            "usage": _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens),
        }
        self._keep_thread(message)
        return message | self._edits

    def opening(self) -> Iterator[bytes]:
        yield _frame({"type": "message_start", "message": self._message})

    def frames(self, update: Update, reply: Reply) -> Iterator[bytes]:
        last = len(reply.first.parts) - 1
        match update:
            case PartStart(index=index, part=part):
                yield _frame({"type": "content_block_start", "index": index, "content_block": _empty_block(part)})
            case Text(text=text):
                yield _delta(last, type="text_delta", text=text)
            case Reasoning(text=text) if self._shows_thinking:
                yield _delta(last, type="thinking_delta", thinking=text)
            case Call(arguments=arguments):
                for piece in in_deltas(arguments_text(dict(arguments))):
                    yield _delta(last, type="input_json_delta", partial_json=piece)
            case PartEnd(index=index, part=part):
                if isinstance(part, Passage) and part.is_reasoning:
                    yield _delta(index, type="signature_delta", signature=self._block(part)["signature"])
                yield _frame({"type": "content_block_stop", "index": index})
            case Usage():
                message = self.whole(reply)
                delta = {name: message[name] for name in _ENDING_FIELDS}
                yield _frame({"type": "message_delta", "delta": delta, "usage": message["usage"], **self._edits})
                yield _frame({"type": "message_stop"})
            case Failure(error):
                yield _frame(error_body(error))

    def heartbeat(self, reply: Reply) -> bytes:
        return _frame({"type": "ping"})

    def _block(self, part: Part) -> JsonObject:
        """Hidden thinking goes into its block's signature, so that it comes back with the next request."""
        block = _empty_block(part)
        if isinstance(part, CallPart):
            return block | {"input": part.arguments}
        if not part.is_reasoning:
            return block | {"text": part.text}
        return block | ({"thinking": part.text} if self._shows_thinking else {"signature": seal(part.text)})

    def _stop_reason(self, reply: Reply) -> str:
        choice = reply.first
        if choice.finish_reason == "tool_calls":
            return "tool_use"
        if choice.finish_reason == "stop":
            return "stop_sequence" if choice.stop in self.request.stop else "end_turn"
        filled_context = reply.usage.prompt_tokens + reply.usage.completion_tokens >= self._context
        reached_cap = reply.usage.completion_tokens == self.request.max_tokens
        return "model_context_window_exceeded" if filled_context and not reached_cap else "max_tokens"


def _empty_block(part: Part) -> JsonObject:
    if isinstance(part, CallPart):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}, "caller": {"type": "direct"}}
    if part.is_reasoning:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": "", "citations": None}


def _read_edited(fields: Fields, model: LoadedModel, store: RecordStore) -> Edited:
    refuse_unsupported("messages", fields)
    conversation = recall_calls(store, read_conversation(fields, model))
    return apply_edits(fields, conversation, partial(count_tokens, model))


def _delta(index: int, **delta: Json) -> bytes:
    return _frame({"type": "content_block_delta", "index": index, "delta": delta})


def _frame(data: JsonObject) -> bytes:
    return sse.event(dump_json(data), data["type"])


def _usage(prompt: int, cached: int = 0, output: int = 0, thinking: int = 0) -> JsonObject:
    """Write the counts of tokens. In this dialect, the three counts of input do not overlap."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": thinking},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
    }
