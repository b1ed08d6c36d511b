"""Answers POST /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from warmlm.api.openai.chat_input import read_conversation
from warmlm.api.openai.exchange import OpenAIExchange, token_logprobs
from warmlm.api.parse.conversation import chat_request, read_prediction
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.api.parse.options import MAX_TOP_LOGPROBS, read_token_cap, read_truncate
from warmlm.api.pipeline.exchange import arguments_text, in_deltas, truncation_notice
from warmlm.api.pipeline.recall import RecordStore, recall_calls
from warmlm.api.pipeline.reply import CallPart, Choice, PartStart, Update
from warmlm.inference.events import Logprob, Reasoning, Text
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, fields: Fields, model: LoadedModel, store: RecordStore | None = None) -> None:
        super().__init__(fields, model)
        refuse_unsupported("chat", fields)
        top_logprobs = _read_top_logprobs(fields)
        cap = _read_cap(fields)
        budget = _read_thinking_budget(fields)
        conversation = read_conversation(fields, ImageReader(model))
        if store:
            conversation = recall_calls(store, conversation)
        self.conversation = replace(conversation, truncate=read_truncate(fields, model))
        request = chat_request(fields, model, self.conversation, "response_format")
        request = replace(request, prediction=read_prediction(fields, model))
        self.request = replace(request, max_tokens=cap, top_logprobs=top_logprobs, thinking_budget=budget)

    def opening(self) -> Iterator[bytes]:
        for choice in range(self.request.choices):
            yield self.chunk([self._delta_of(choice, role="assistant", content="")], **truncation_notice(self.request))

    def empty_delta(self, choice: int) -> JsonObject:
        return self._delta_of(choice)

    def deltas(self, update: Update) -> Iterator[JsonObject]:
        match update:
            case Text(choice, text, logprobs):
                yield self._delta_of(choice, content=text) | {"logprobs": self._logprobs(logprobs)}
            case Reasoning(choice, text):
                yield self._delta_of(choice, reasoning_content=text)
            case PartStart(choice, part=CallPart() as call):
                opening = tool_call(call) | {"function": {"name": call.name, "arguments": ""}}
                yield self._delta_of(choice, tool_calls=[{"index": call.index, **opening}])
                for piece in in_deltas(arguments_text(call.arguments)):
                    yield self._delta_of(choice, tool_calls=[{"index": call.index, "function": {"arguments": piece}}])

    def content_of(self, choice: Choice) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": choice.text, "refusal": None, "annotations": []}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.calls:
            message["content"] = choice.text or None
            message["tool_calls"] = list(map(tool_call, choice.calls))
        return {"message": message}

    def logprobs_of(self, choice: Choice) -> JsonObject | None:
        return self._logprobs(choice.logprobs)

    def _delta_of(self, choice: int, **delta: Json) -> JsonObject:
        return {"index": choice, "delta": delta, "logprobs": None, "finish_reason": None}

    def _logprobs(self, logprobs: Sequence[Logprob]) -> JsonObject | None:
        if self.request.top_logprobs is None:
            return None
        return {"content": token_logprobs(self._vocabulary, logprobs), "refusal": None}


def tool_call(call: CallPart) -> JsonObject:
    function = {"name": call.name, "arguments": arguments_text(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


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
    """Read llama.cpp's budget, where -1 is no limit. A think block can be closed only after its first token."""
    budget = fields.integer("reasoning_budget_tokens", -1)
    return None if budget is None or budget < 0 else max(budget, 1)
