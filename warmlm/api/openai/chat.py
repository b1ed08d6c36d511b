"""Answers POST /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from warmlm.api.exchange import in_deltas, truncation_notice
from warmlm.api.openai.chat_input import read_conversation
from warmlm.api.openai.exchange import OpenAIExchange, token_logprobs
from warmlm.api.parse.conversation import chat_request
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_TOP_LOGPROBS, read_token_cap, read_truncate
from warmlm.api.recall import CallMemory, arguments_text
from warmlm.inference.events import Call, Event, Finish, Logprob, Reasoning, Text
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Fields, served: LoadedModel, calls: CallMemory | None = None) -> None:
        super().__init__(fields, served)
        refuse_unsupported("chat", fields)
        self._calls = calls or CallMemory()
        top_logprobs = _read_top_logprobs(fields)
        cap = _read_cap(fields)
        budget = _read_thinking_budget(fields)
        conversation = self._calls.recall(read_conversation(fields, ImageReader(served)))
        self.conversation = replace(conversation, truncate=read_truncate(fields, served))
        request = chat_request(fields, served, self.conversation, "response_format")
        self.request = replace(request, max_tokens=cap, top_logprobs=top_logprobs, thinking_budget=budget)

    def opening(self) -> Iterator[bytes]:
        for choice in range(self.request.choices):
            yield self.chunk([self._delta_of(choice, role="assistant", content="")], **truncation_notice(self.request))

    def empty_delta(self, choice: int) -> dict[str, Json]:
        return self._delta_of(choice)

    def translate(self, event: Event) -> Iterator[bytes]:
        if not isinstance(event, Call):
            yield from super().translate(event)
            return
        opening = {"index": event.index, **self._tool_call(event, arguments="")}
        yield self.chunk([self._delta_of(event.choice, tool_calls=[opening])])
        for piece in in_deltas(arguments_text(event.arguments)):
            call = {"index": event.index, "function": {"arguments": piece}}
            yield self.chunk([self._delta_of(event.choice, tool_calls=[call])])

    def delta(self, event: Event) -> JsonObject | None:
        match event:
            case Text(choice, text, logprobs):
                return self._delta_of(choice, content=text) | {"logprobs": self._logprobs(logprobs)}
            case Reasoning(choice, text):
                return self._delta_of(choice, reasoning_content=text)
            case Finish(choice, reason):
                return self._delta_of(choice) | {"finish_reason": reason}
        return None

    def whole_choice(self, choice: int, events: list[Event]) -> JsonObject:
        texts = [event for event in events if isinstance(event, Text)]
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        calls = [self._tool_call(event, arguments_text(event.arguments)) for event in events if isinstance(event, Call)]
        content = "".join(text.text for text in texts)
        message: dict[str, Json] = {"role": "assistant", "content": content, "refusal": None, "annotations": []}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["content"] = content or None
            message["tool_calls"] = calls
        return {
            "index": choice,
            "message": message,
            "logprobs": self._logprobs([logprob for text in texts for logprob in text.logprobs]),
            "finish_reason": next(event.reason for event in events if isinstance(event, Finish)),
        }

    def _delta_of(self, choice: int, **delta: Json) -> dict[str, Json]:
        return {"index": choice, "delta": delta, "logprobs": None, "finish_reason": None}

    def _tool_call(self, call: Call, arguments: str) -> JsonObject:
        call_id = self._calls.remember(call, "call_")
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _logprobs(self, logprobs: Sequence[Logprob]) -> JsonObject | None:
        if self.request.top_logprobs is None:
            return None
        return {"content": token_logprobs(self._vocabulary, logprobs), "refusal": None}


def _read_top_logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS) or 0
    if fields.flag("logprobs"):
        return top
    if top:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    return None


def _read_cap(fields: Fields) -> int | None:
    cap = read_token_cap(fields)
    if cap == 0 and "max_completion_tokens" in fields:
        fields.invalid("max_completion_tokens", "a positive integer")
    # To distributed-llama's clients, a max_tokens of 0 is no cap.
    return None if cap == 0 and "max_tokens" in fields else cap


def _read_thinking_budget(fields: Fields) -> int | None:
    """Read llama.cpp's budget, in which -1 is none. A think block can be closed only after its first token."""
    budget = fields.integer("reasoning_budget_tokens", -1)
    return None if budget is None or budget < 0 else max(budget, 1)
