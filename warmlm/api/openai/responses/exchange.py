"""Answers POST /v1/responses and /v1/responses/input_tokens."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from warmlm.api.exchange import Exchange, new_id, truncation_notice
from warmlm.api.lazy_json import encode_json, json_size
from warmlm.api.openai.exchange import timings
from warmlm.api.openai.responses.input import read_conversation, read_history
from warmlm.api.openai.responses.output import Output, StreamEvents
from warmlm.api.openai.responses.store import ResponseStore, Stored, with_id
from warmlm.api.openai.responses.tools import Toolbox
from warmlm.api.parse.conversation import chat_request, count_tokens, single
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import MAX_TOP_LOGPROBS, read_truncate
from warmlm.api.recall import CallMemory
from warmlm.errors import ContextOverflow
from warmlm.httpcore import sse
from warmlm.inference.events import Call, Event, Failure, Finish, Reasoning, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import Json, JsonObject

_ECHOED = ("instructions", "previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key")
_FUNCTION_DEFAULTS = {"description": None, "parameters": None, "strict": False}


def count_input_tokens(fields: Fields, served: LoadedModel, store: ResponseStore, calls: CallMemory) -> JsonObject:
    refuse_unsupported("responses", fields)
    conversation = read_conversation(fields, served, read_history(fields, store), Toolbox(fields))
    return {"object": "response.input_tokens", "input_tokens": count_tokens(served, calls.recall(conversation))}


class ResponseExchange(Exchange):
    def __init__(self, fields: Fields, served: LoadedModel, store: ResponseStore, calls: CallMemory) -> None:
        refuse_unsupported("responses", fields)
        self.stream = fields.flag("stream")
        self._store = store
        self._calls = calls
        self._toolbox = Toolbox(fields)
        cap = _read_cap(fields)
        top_logprobs = _read_top_logprobs(fields)
        history = read_history(fields, store)
        try:
            self.conversation = calls.recall(read_conversation(fields, served, history, self._toolbox))
            request = single(fields, chat_request(fields, served, self.conversation, "text.format"))
        except ContextOverflow as overflow:
            if not self.stream:
                raise
            self.refusal = overflow  # Codex shortens its history only on `response.failed`.
            request = GenerateRequest(())
        self.request = replace(request, max_tokens=cap, top_logprobs=top_logprobs)

        self._response = _new_response(fields, served, self.request)
        self._history = tuple(with_id(item.values) for item in history) if self._response["store"] else ()
        self._history_bytes = sum(map(json_size, self._history))
        seals_reasoning = "reasoning.encrypted_content" in fields.strings("include")
        self._output = Output(self._response["id"], served.prompter.vocabulary, seals_reasoning=seals_reasoning)
        self._response["output"] = self._output.items
        self._sequence_numbers = count()
        self._is_cut_off = False

    def whole(self, events: list[Event]) -> JsonObject:
        for event in events:
            list(self._apply(event))
        return self._response

    def opening(self) -> Iterator[bytes]:
        yield self._frame({"type": "response.created", "response": self._response})
        yield self.heartbeat()

    def translate(self, event: Event) -> Iterator[bytes]:
        return map(self._frame, self._apply(event))

    def heartbeat(self) -> bytes:
        return self._frame({"type": "response.in_progress", "response": self._response})

    def _frame(self, data: JsonObject) -> bytes:
        return sse.event(encode_json({**data, "sequence_number": next(self._sequence_numbers)}), data["type"])

    def _apply(self, event: Event) -> StreamEvents:
        """Add an event to the response, and yield what a stream would say of it."""
        match event:
            case Text(text=text, logprobs=logprobs):
                yield from self._output.add_text(text, logprobs)
            case Reasoning(text=text):
                yield from self._output.add_reasoning(text)
            case Call(name=name):
                yield from self._output.add_call(event, self._calls.remember(event, "call_"), self._toolbox.find(name))
            case Finish(reason=reason):
                # A request that only warms the cache has done all that it was asked to.
                self._is_cut_off = reason == "length" and self.request.max_tokens != 0
                yield from self._output.close("incomplete" if self._is_cut_off else "completed")
            case Usage():
                self._conclude(event)
                yield {"type": f"response.{self._response['status']}", "response": self._response}
            case Failure(error):
                list(self._output.close("incomplete"))
                self._response["status"] = "failed"
                self._response["error"] = {"code": error.code or "server_error", "message": str(error)}
                yield {"type": "response.failed", "response": self._response}

    def _conclude(self, usage: Usage) -> None:
        self._response |= {
            "status": "incomplete" if self._is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut_off else None,
            "completed_at": None if self._is_cut_off else int(time.time()),
            "timings": timings(usage),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self._response["store"]:
            self._store.put(Stored(self._history, self._response), self._history_bytes + json_size(self._response))


def _read_cap(fields: Fields) -> int | None:
    cap = fields.integer("max_output_tokens", 1)
    only_warms = fields.object("prompt_cache_options").flag("prewarm") or not fields.flag("generate", True)
    return 0 if only_warms else cap


def _read_top_logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top:
        return top
    return 0 if "message.output_text.logprobs" in fields.strings("include") else None


def _new_response(fields: Fields, served: LoadedModel, request: GenerateRequest) -> dict[str, Json]:
    """Build a response with every field, since clients check even the first event against the whole schema."""
    tools = [_FUNCTION_DEFAULTS | tool if tool["type"] == "function" else tool for tool in fields.get("tools") or []]
    reasoning = fields.object("reasoning")
    text = fields.object("text")
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": served.name,
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        **{name: fields.get(name) for name in _ECHOED},
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "presence_penalty": request.sampling.presence_penalty,
        "frequency_penalty": request.sampling.frequency_penalty,
        "max_output_tokens": request.max_tokens,
        "top_logprobs": request.top_logprobs or 0,
        "tools": tools,
        "tool_choice": fields.get("tool_choice") or "auto",
        "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
        "text": {**text.values, "format": text.get("format") or {"type": "text"}},
        "reasoning": {"effort": reasoning.string("effort"), "summary": reasoning.string("summary")},
        "truncation": "auto" if read_truncate(fields, served) else "disabled",
        **truncation_notice(request),
        "store": fields.flag("store", True),
        "background": False,
        "service_tier": "default",
        "metadata": fields.object("metadata").values,
    }
