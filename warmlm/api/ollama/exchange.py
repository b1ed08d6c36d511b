"""Writes the replies of /api/chat and /api/generate, whole or as lines of JSON."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from warmlm.api.exchange import Exchange, truncation_notice
from warmlm.api.lazy_json import encode_json
from warmlm.api.ollama.options import read_options, read_token_cap, read_top_logprobs
from warmlm.api.openai.exchange import token_logprobs
from warmlm.api.parse.conversation import single
from warmlm.api.parse.fields import Fields
from warmlm.errors import RequestError
from warmlm.inference.events import Call, Event, Failure, Finish, Logprob, Reasoning, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest
from warmlm.json_types import Json, JsonObject

NDJSON = "application/x-ndjson"


@dataclass(frozen=True)
class Arrival:
    """A request whose model is ready. The times are those of `time.monotonic_ns`."""

    model: str  # as the request spelt it, which is how Ollama's replies name it
    served: LoadedModel
    received_at: int
    loaded_at: int

    def durations(self) -> JsonObject:
        total = time.monotonic_ns() - self.received_at
        return {"total_duration": total, "load_duration": self.loaded_at - self.received_at}


@dataclass
class Output:
    """What the model wrote: all of it, or the part for one line of a stream."""

    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    def add(self, event: Event) -> "Output":
        if isinstance(event, Text):
            self.text.append(event.text)
            self.logprobs += event.logprobs
        elif isinstance(event, Reasoning):
            self.thinking.append(event.text)
        elif isinstance(event, Call):
            self.calls.append(event)
        return self


class OllamaExchange(Exchange):
    stream_type = NDJSON

    def __init__(self, fields: Fields, arrival: Arrival) -> None:
        self.stream = fields.flag("stream", True)
        self._arrival = arrival
        self._output = Output()
        self._done_reason = "stop"
        options = read_options(fields, arrival.served)
        cap = read_token_cap(options)
        top_logprobs = read_top_logprobs(fields)
        request = single(options, self._read(fields, options, arrival.served))
        self.request = replace(request, max_tokens=cap, top_logprobs=top_logprobs)

    @abstractmethod
    def _read(self, fields: Fields, options: Fields, served: LoadedModel) -> GenerateRequest:
        """Reads the prompt and the sampling options."""

    @abstractmethod
    def _payload(self, output: Output) -> JsonObject:
        """Returns the route's own fields for some output."""

    def _ending(self, output: Output) -> JsonObject:
        """Returns the route's own fields for the last line, given all the output."""
        return {}

    def whole(self, events: list[Event]) -> Json:
        for event in events:
            self._note(event)
        usage = events[-1]
        assert isinstance(usage, Usage)
        return self._last(self._output, usage)

    def translate(self, event: Event) -> Iterator[bytes]:
        self._note(event)
        if isinstance(event, Failure):
            yield json_line(error_body(event.error))
        elif isinstance(event, Usage):
            yield json_line(self._last(Output(), event))
        elif isinstance(event, Text | Reasoning | Call):
            yield json_line(self._part(Output().add(event)))

    def heartbeat(self) -> bytes:
        return json_line(self._part(Output()))

    def _note(self, event: Event) -> None:
        self._output.add(event)
        if isinstance(event, Finish) and event.reason == "length":  # a reply that ends in calls is a "stop" too
            self._done_reason = "length"

    def _part(self, output: Output) -> dict[str, Json]:
        part = {"model": self._arrival.model, "created_at": timestamp(), **self._payload(output), "done": False}
        if output.logprobs:
            part["logprobs"] = token_logprobs(self._arrival.served.prompter.vocabulary, output.logprobs)
        return part

    def _last(self, output: Output, usage: Usage) -> JsonObject:
        decode_seconds = usage.completion_tokens / usage.decode_tps if usage.decode_tps else 0
        return {
            **self._part(output),
            "done": True,
            "done_reason": self._done_reason,
            **self._ending(self._output),
            **self._arrival.durations(),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "eval_count": usage.completion_tokens,
            # Apps divide by these two.
            "prompt_eval_duration": max(1, round(usage.first_token_ms * 1e6)),
            "eval_duration": max(1, round(decode_seconds * 1e9)),
            **truncation_notice(self.request),
        }


def error_body(error: RequestError) -> JsonObject:
    return {"error": str(error)}


def json_line(value: JsonObject) -> bytes:
    return encode_json(value) + b"\n"


def timestamp(seconds: float | None = None) -> str:
    """Writes a time, or else the present one, in RFC 3339."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
