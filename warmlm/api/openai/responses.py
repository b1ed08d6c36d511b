"""POST /v1/responses."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from warmlm.api.openai.exchange import new_id, timings, token_logprobs
from warmlm.api.openai.response_store import ResponseStore
from warmlm.api.openai.responses_input import read_items, read_tools
from warmlm.api.parse.conversation import (
    arguments_text,
    chat_request,
    in_deltas,
    read_openai_tool_choice,
    read_schema,
    read_variables,
    single,
    with_tools,
)
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_MESSAGES, MAX_TOP_LOGPROBS
from warmlm.chat.messages import Conversation, Message
from warmlm.errors import ContextOverflow, RequestError
from warmlm.httpcore import sse
from warmlm.httpcore.json_body import dump_json
from warmlm.inference.events import Call, Event, Failure, Finish, Reasoning, Text, Usage
from warmlm.inference.request import GenerateRequest
from warmlm.inference.served import ServedModel

_HOSTED = ("background", "conversation", "prompt", "context_management")
_Events = Iterator[dict[str, Any]]


class ResponseExchange:
    refusal: RequestError | None = None

    def __init__(self, store: ResponseStore, fields: Fields, served: ServedModel) -> None:
        for name in _HOSTED:
            if fields.get(name):
                fields.refuse(name, "is a feature of OpenAI's own service; leave it out")
        self.stream, self._store, self._vocabulary = fields.flag("stream"), store, served.prompter.vocabulary
        self._offered = list(read_tools(fields))
        top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
        if not top:
            top = (
                0
                if isinstance(include := fields.get("include"), list) and "message.output_text.logprobs" in include
                else None
            )
        cap = fields.integer("max_output_tokens", 1)
        try:
            self._history = self._read_history(fields, ImageReader(served))
            request = single(fields, chat_request(fields, served, self._read_conversation(fields), "text.format"))
        except ContextOverflow as error:
            if not self.stream:
                raise
            request, self.refusal = GenerateRequest(()), error  # Codex shortens its history only on `response.failed`
        self.request = replace(request, max_tokens=cap, top_logprobs=top)
        self._response = _new_response(fields, served.name, self.request)
        self._output: list[dict[str, Any]] = self._response["output"]
        self._numbers = count()
        self._cut_off = False

    def opening(self) -> Iterator[bytes]:
        yield self._frame({"type": "response.created", "response": self._response})
        yield self.heartbeat()

    def heartbeat(self) -> bytes:
        return self._frame({"type": "response.in_progress", "response": self._response})

    def translate(self, event: Event) -> Iterator[bytes]:
        return map(self._frame, self._events(event))

    def whole(self, events: list[Event]) -> dict[str, Any]:
        for event in events:
            list(self._events(event))
        return self._response

    def _read_history(self, fields: Fields, images: ImageReader) -> tuple[Message, ...]:
        earlier: list[Message] = []
        if previous := fields.string("previous_response_id"):
            stored = self._store.get(previous, "previous_response_id")
            earlier = [*stored.messages, *read_items(map(Fields, stored.response["output"]), self._store, images)]
        if isinstance(text := fields.get("input"), str):
            return (*earlier, Message("user", text))
        if not (messages := (*earlier, *read_items(fields.objects("input", MAX_MESSAGES), self._store, images))):
            fields.invalid("input", "a string or a list of items")
        return messages

    def _read_conversation(self, fields: Fields) -> Conversation:
        instructions = [Message("system", text)] if (text := fields.string("instructions")) else []
        conversation = Conversation(
            (*instructions, *self._history),
            read_variables(fields, fields.object("reasoning").string("effort")),
            schema=read_schema(fields.object("text").object("format")),
        )
        mode, names, named = read_openai_tool_choice(fields)
        full_names = {each.name: each.tool.name for each in self._offered} | {
            each.tool.name: each.tool.name for each in self._offered
        }
        names = names and [full_names.get(name, name) for name in names]
        parallel = fields.flag("parallel_tool_calls", True) and not named
        return with_tools(conversation, [each.tool for each in self._offered], mode, names, parallel=parallel)

    def _frame(self, data: dict[str, Any]) -> bytes:
        return sse.event(dump_json({**data, "sequence_number": next(self._numbers)}), data["type"])

    def _events(self, event: Event) -> _Events:
        """Each event must be framed before the next is asked for, since the objects in it go on changing."""
        match event:
            case Text(text=text, logprobs=logprobs):
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
                item = {"type": "message", "role": "assistant"}
                yield from self._extend("msg_", item, part, text, logprobs=token_logprobs(self._vocabulary, logprobs))
            case Reasoning(text=text):
                yield from self._extend(
                    "rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text", "text": ""}, text
                )
            case Call():
                yield from self._call(event)
            case Finish(reason=reason):
                self._cut_off = reason == "length"
                yield from self._close("incomplete" if self._cut_off else "completed")
            case Usage():
                yield self._conclude(event)
            case Failure(error):
                self._response |= {
                    "status": "failed",
                    "error": {"code": error.code or "server_error", "message": str(error)},
                }
                yield {"type": "response.failed", "response": self._response}

    def _extend(self, prefix: str, item: dict[str, Any], part: dict[str, Any], text: str, **more: list[Any]) -> _Events:
        if not self._output or (self._output[-1]["type"], self._output[-1]["status"]) != (item["type"], "in_progress"):
            yield from self._open({"id": new_id(prefix), **item, "content": []})
            self._output[-1]["content"].append(part)
            yield self._about("content_part.added", content_index=0, part=part)
        part = self._output[-1]["content"][0]
        for name, value in {"text": text, **more}.items():
            part[name] += value
        yield self._about(f"{part['type']}.delta", content_index=0, delta=text, **more)

    def _call(self, call: Call) -> _Events:
        offered = next((each for each in self._offered if each.tool.name == call.name), None)
        item = {"id": new_id("fc_"), "call_id": new_id("call_"), "name": offered.name if offered else call.name}
        if offered and offered.namespace:
            item["namespace"] = offered.namespace
        kind, field, text = "function_call", "arguments", arguments_text(call.arguments)
        if offered and offered.custom:
            kind, field, text = (
                "custom_tool_call",
                "input",
                given if isinstance(given := call.arguments.get("input"), str) else text,
            )
        yield from self._open({**item, "type": kind, field: ""})
        for piece in in_deltas(text):
            yield self._about(f"{kind}_{field}.delta", delta=piece)
        self._output[-1][field] = text
        yield self._about(f"{kind}_{field}.done", name=item["name"], **{field: text})
        yield from self._close("completed")

    def _open(self, item: dict[str, Any]) -> _Events:
        yield from self._close("completed")
        self._output.append({**item, "status": "in_progress"})
        yield {"type": "response.output_item.added", "output_index": len(self._output) - 1, "item": self._output[-1]}

    def _close(self, status: str) -> _Events:
        if not self._output or (item := self._output[-1])["status"] != "in_progress":
            return
        for part in item.get("content", ()):
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._about(f"{part['type']}.done", content_index=0, **done)
            yield self._about("content_part.done", content_index=0, part=part)
        item["status"] = status
        yield {"type": "response.output_item.done", "output_index": len(self._output) - 1, "item": item}

    def _about(self, kind: str, **more: Any) -> dict[str, Any]:
        return {
            "type": f"response.{kind}",
            "item_id": self._output[-1]["id"],
            "output_index": len(self._output) - 1,
            **more,
        }

    def _conclude(self, usage: Usage) -> dict[str, Any]:
        self._response |= {
            "status": "incomplete" if self._cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut_off else None,
            "completed_at": None if self._cut_off else int(time.time()),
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
            self._store.put(self._history, self._response)
        return {"type": f"response.{self._response['status']}", "response": self._response}


def _new_response(fields: Fields, model: str, request: GenerateRequest) -> dict[str, Any]:
    """Every field is there from the first event on. Clients check each event against the whole schema."""
    defaults = {"description": None, "parameters": None, "strict": False}
    tools = [defaults | tool if tool["type"] == "function" else tool for tool in fields.get("tools") or []]
    echoed = ("instructions", "previous_response_id", "max_tool_calls", "safety_identifier", "prompt_cache_key")
    reasoning, sampling = fields.object("reasoning"), request.sampling
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        **{name: fields.get(name) for name in echoed},
        **{name: getattr(sampling, name) for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")},
        "max_output_tokens": request.max_tokens,
        "top_logprobs": request.top_logprobs or 0,
        "tools": tools,
        "tool_choice": fields.get("tool_choice") or "auto",
        "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
        "text": {**fields.object("text").values, "format": fields.object("text").get("format") or {"type": "text"}},
        "reasoning": {"effort": reasoning.string("effort"), "summary": reasoning.string("summary")},
        "truncation": "disabled",
        "store": fields.flag("store", True),
        "background": False,
        "service_tier": "default",
        "metadata": fields.object("metadata").values,
    }
