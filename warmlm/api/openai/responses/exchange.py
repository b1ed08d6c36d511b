"""Answers POST /v1/responses and /v1/responses/input_tokens."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from warmlm.api.openai.exchange import timings
from warmlm.api.openai.responses.input import read_conversation, read_history
from warmlm.api.openai.responses.output import Output
from warmlm.api.openai.responses.store import store_response
from warmlm.api.openai.responses.tools import Toolbox
from warmlm.api.parse.conversation import chat_request, count_tokens, single
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import MAX_TOP_LOGPROBS, read_truncate
from warmlm.api.pipeline.exchange import TextExchange, truncation_notice
from warmlm.api.pipeline.lazy_json import encode_json
from warmlm.api.pipeline.recall import RecordStore, recall_calls
from warmlm.api.pipeline.reply import Reply, Update, new_id
from warmlm.errors import ContextOverflow
from warmlm.httpcore import sse
from warmlm.inference.events import Failure, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import JsonObject

_ECHOED = ("instructions", "previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key")
_FUNCTION_DEFAULTS = {"description": None, "parameters": None, "strict": False}


def count_input_tokens(fields: Fields, model: LoadedModel, store: RecordStore) -> JsonObject:
    refuse_unsupported("responses", fields)
    conversation = read_conversation(fields, model, read_history(fields, store), Toolbox(fields))
    return {"object": "response.input_tokens", "input_tokens": count_tokens(model, recall_calls(store, conversation))}


class ResponseExchange(TextExchange):
    def __init__(self, fields: Fields, model: LoadedModel, store: RecordStore) -> None:
        refuse_unsupported("responses", fields)
        self.stream = fields.flag("stream")
        self._store = store
        toolbox = Toolbox(fields)
        cap = _read_cap(fields)
        top_logprobs = _read_top_logprobs(fields)
        history = read_history(fields, store)
        try:
            self.conversation = recall_calls(store, read_conversation(fields, model, history, toolbox))
            request = single(fields, chat_request(fields, model, self.conversation, "text.format"))
        except ContextOverflow as overflow:
            if not self.stream:
                raise
            self.refusal = overflow  # Codex shortens its history only on `response.failed`.
            request = GenerateRequest(())
        self.request = replace(request, max_tokens=cap, top_logprobs=top_logprobs)

        self._response = _new_response(fields, model, self.request)
        self._history = [item.values for item in history] if self._response["store"] else []
        seals = "reasoning.encrypted_content" in fields.strings("include")
        self._output = Output(self._response["id"], model.prompter.vocabulary, toolbox, seals_reasoning=seals)
        self._sequence_numbers = count()

    def whole(self, reply: Reply) -> JsonObject:
        usage = reply.usage
        # A request that only warms the cache has done all that it was asked to.
        is_cut_off = reply.first.finish_reason == "length" and self.request.max_tokens != 0
        response = self._so_far(reply) | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "completed_at": None if is_cut_off else int(time.time()),
            "timings": timings(usage),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if response["store"]:
            store_response(self._store, response, self._history)
        return response

    def opening(self) -> Iterator[bytes]:
        yield self._status_frame("created", self._response)
        yield self._status_frame("in_progress", self._response)

    def frames(self, update: Update, reply: Reply) -> Iterator[bytes]:
        match update:
            case Usage():
                response = self.whole(reply)
                yield self._status_frame(response["status"], response)
            case Failure(error):
                details = {"code": error.code or "server_error", "message": str(error)}
                yield self._status_frame("failed", self._so_far(reply) | {"status": "failed", "error": details})
            case _:
                yield from map(self._frame, self._output.events(update, reply.first))

    def heartbeat(self, reply: Reply) -> bytes:
        return self._status_frame("in_progress", self._so_far(reply))

    def _so_far(self, reply: Reply) -> JsonObject:
        return self._response if self.refusal else self._response | {"output": self._output.items(reply.first)}

    def _status_frame(self, status: str, response: JsonObject) -> bytes:
        return self._frame({"type": f"response.{status}", "response": response})

    def _frame(self, data: JsonObject) -> bytes:
        return sse.event(encode_json({**data, "sequence_number": next(self._sequence_numbers)}), data["type"])


def _read_cap(fields: Fields) -> int | None:
    cap = fields.integer("max_output_tokens", 1)
    only_warms = fields.object("prompt_cache_options").flag("prewarm") or not fields.flag("generate", True)
    return 0 if only_warms else cap


def _read_top_logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top:
        return top
    return 0 if "message.output_text.logprobs" in fields.strings("include") else None


def _new_response(fields: Fields, model: LoadedModel, request: GenerateRequest) -> JsonObject:
    """Build a response with every field, since clients check even the first event against the whole schema."""
    tools = [_FUNCTION_DEFAULTS | tool if tool["type"] == "function" else tool for tool in fields.get("tools") or []]
    reasoning = fields.object("reasoning")
    text = fields.object("text")
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model.name,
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
        "truncation": "auto" if read_truncate(fields, model) else "disabled",
        **truncation_notice(request),
        "store": fields.flag("store", True),
        "background": False,
        "service_tier": "default",
        "metadata": fields.object("metadata").values,
        "output": [],
    }
