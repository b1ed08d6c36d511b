"""Writes the replies of /api/chat and /api/generate, whole or as lines of JSON."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from warmlm.api.ollama.options import read_options, read_token_cap, read_top_logprobs
from warmlm.api.openai.exchange import token_logprobs
from warmlm.api.parse.conversation import single
from warmlm.api.parse.fields import Fields
from warmlm.api.pipeline.exchange import TextExchange, truncation_notice
from warmlm.api.pipeline.lazy_json import encode_json
from warmlm.api.pipeline.reply import CallPart, Choice, PartEnd, Reply, Update
from warmlm.errors import RequestError
from warmlm.inference.events import Failure, Logprob, Reasoning, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import JsonObject

NDJSON = "application/x-ndjson"


@dataclass(frozen=True)
class Arrival:
    """A request whose model is ready. The times are those of `time.monotonic_ns`."""

    name: str  # Ollama's replies name the model as the request did.
    model: LoadedModel
    received_at: int
    loaded_at: int

    def durations(self) -> JsonObject:
        total = time.monotonic_ns() - self.received_at
        return {"total_duration": total, "load_duration": self.loaded_at - self.received_at}


class OllamaExchange(TextExchange):
    stream_type = NDJSON

    def __init__(self, fields: Fields, arrival: Arrival) -> None:
        self.stream = fields.flag("stream", True)
        self._arrival = arrival
        options = read_options(fields, arrival.model)
        cap = read_token_cap(options)
        top_logprobs = read_top_logprobs(fields)
        request = single(options, self._read(fields, options, arrival.model))
        self.request = replace(request, max_tokens=cap, top_logprobs=top_logprobs)

    @abstractmethod
    def _read(self, fields: Fields, options: Fields, model: LoadedModel) -> GenerateRequest:
        """Read the prompt and the sampling options."""

    @abstractmethod
    def _payload(self, text: str, thinking: str, calls: Sequence[CallPart]) -> JsonObject:
        """Return the route's own fields for some output."""

    def _ending(self, choice: Choice) -> JsonObject:
        """Return the route's own fields for the last line."""
        return {}

    def whole(self, reply: Reply) -> JsonObject:
        choice = reply.first
        return self._line(choice.text, choice.reasoning, choice.calls, choice.logprobs) | self._summary(reply)

    def frames(self, update: Update, reply: Reply) -> Iterator[bytes]:
        match update:
            case Text(text=text, logprobs=logprobs):
                yield json_line(self._line(text, logprobs=logprobs))
            case Reasoning(text=text):
                yield json_line(self._line(thinking=text))
            case PartEnd(part=CallPart() as call):
                yield json_line(self._line(calls=[call]))
            case Usage():
                yield json_line(self._line() | self._summary(reply))
            case Failure(error):
                yield json_line(error_body(error))

    def heartbeat(self, reply: Reply) -> bytes:
        return json_line(self._line())

    def _line(
        self, text: str = "", thinking: str = "", calls: Sequence[CallPart] = (), logprobs: Sequence[Logprob] = ()
    ) -> JsonObject:
        payload = self._payload(text, thinking, calls)
        line = {"model": self._arrival.name, "created_at": timestamp(), **payload, "done": False}
        if logprobs:
            line["logprobs"] = token_logprobs(self._arrival.model.prompter.vocabulary, logprobs)
        return line

    def _summary(self, reply: Reply) -> JsonObject:
        usage = reply.usage
        decode_seconds = usage.completion_tokens / usage.decode_tps if usage.decode_tps else 0
        return {
            "done": True,
            "done_reason": "length" if reply.first.finish_reason == "length" else "stop",  # also after tool calls
            **self._ending(reply.first),
            **self._arrival.durations(),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "eval_count": usage.completion_tokens,
            # Apps divide by these two durations, so neither may be 0.
            "prompt_eval_duration": max(1, round(usage.first_token_ms * 1e6)),
            "eval_duration": max(1, round(decode_seconds * 1e9)),
            **truncation_notice(self.request),
        }


def error_body(error: RequestError) -> JsonObject:
    if error.code == "model_not_found":
        return {"error": f"model not found: {error}"}  # Ollama's own program looks for these words.
    return {"error": str(error)}


def json_line(value: JsonObject) -> bytes:
    return encode_json(value) + b"\n"


def timestamp(seconds: float | None = None) -> str:
    """Write a time, or else the current time, in RFC 3339."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
