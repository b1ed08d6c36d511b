"""Frames the replies of OpenAI's chat and completions routes, which differ only inside each choice."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

from warmlm.api.exchange import Exchange, final_usage, new_id, truncation_notice
from warmlm.api.lazy_json import LazyList, encode_json
from warmlm.api.openai.errors import error_body
from warmlm.api.parse.fields import Fields
from warmlm.chat.vocabulary import Vocabulary
from warmlm.httpcore import sse
from warmlm.inference.events import Event, Failure, Finish, Logprob, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject

_DONE = sse.event(b"[DONE]")


class OpenAIExchange(Exchange):
    """The base of the chat and completions exchanges."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, fields: Fields, served: LoadedModel) -> None:
        self.stream = fields.flag("stream")
        self._include_usage = fields.object("stream_options").flag("include_usage")
        self._vocabulary = served.prompter.vocabulary
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": served.name}
        self._finished: set[int] = set()
        self._last_finish: JsonObject | None = None

    @abstractmethod
    def empty_delta(self, choice: int) -> dict[str, Json]:
        """Return a chunk's choice that says nothing."""

    @abstractmethod
    def delta(self, event: Event) -> JsonObject | None:
        """Return the chunk's choice for an event, if it has one."""

    @abstractmethod
    def whole_choice(self, choice: int, events: list[Event]) -> JsonObject:
        """Build one choice of a reply that is not streamed, from that choice's events."""

    def collect(self, choice: int, events: list[Event]) -> dict[str, Json]:
        """Build one choice as plain lists and dicts, for the Python API."""
        return dict(json.loads(encode_json(self.whole_choice(choice, events))))

    def whole(self, events: list[Event]) -> dict[str, Json]:
        usage = final_usage(events)
        by_choice: list[list[Event]] = [[] for _ in range(self.request.choices)]
        for event in events:
            if not isinstance(event, Usage | Failure):
                by_choice[event.choice].append(event)
        return {
            **self._head,
            "object": self.whole_object,
            "usage": _usage(usage),
            **self._closing_fields(usage),
            "choices": [self.whole_choice(choice, own) for choice, own in enumerate(by_choice)],
        }

    def translate(self, event: Event) -> Iterator[bytes]:
        if isinstance(event, Failure):
            yield sse.event(encode_json(error_body(event.error)))
            yield _DONE
        elif isinstance(event, Usage):
            closing = self._closing_fields(event)
            yield self.chunk([self._last_finish], **closing)
            if self._include_usage:
                yield self.chunk([], usage=_usage(event), **closing)
            yield _DONE
        else:
            yield from self._choice_chunks(event)

    def heartbeat(self) -> bytes:
        unfinished = (choice for choice in range(self.request.choices) if choice not in self._finished)
        return self.chunk([self.empty_delta(next(unfinished, 0))])

    def chunk(self, choices: list[Json], **more: Json) -> bytes:
        """Frame one event of the stream."""
        usage = {"usage": None} if self._include_usage else {}
        return sse.event(encode_json({**self._head, "object": self.chunk_object, "choices": choices, **usage, **more}))

    def _choice_chunks(self, event: Event) -> Iterator[bytes]:
        delta = self.delta(event)
        if isinstance(event, Finish):
            self._finished.add(event.choice)
        if len(self._finished) == self.request.choices:
            self._last_finish = delta  # It waits for the timings, which follow at once.
        elif delta:
            yield self.chunk([delta])

    def _closing_fields(self, usage: Usage) -> dict[str, Json]:
        return {"timings": timings(usage), **truncation_notice(self.request)}


def timings(usage: Usage) -> JsonObject:
    return {
        "prefill_tps": usage.prefill_tps,
        "decode_tps": usage.decode_tps,
        "first_token_ms": usage.first_token_ms,
        "drafted": usage.drafted,
        "accepted": usage.accepted,
    }


def token_logprobs(vocabulary: Vocabulary, logprobs: Sequence[Logprob]) -> LazyList[Logprob]:
    """Spell log-probabilities as the chat and Responses routes have them."""
    return LazyList(logprobs, partial(_token_with_alternatives, vocabulary))


def _token_with_alternatives(vocabulary: Vocabulary, logprob: Logprob) -> JsonObject:
    alternatives = [_token(vocabulary, token, value) for token, value in logprob.top]
    return {**_token(vocabulary, logprob.token, logprob.value), "top_logprobs": alternatives}


def _token(vocabulary: Vocabulary, token: int, value: float) -> JsonObject:
    return {"token": vocabulary.label_of(token), "logprob": value, "bytes": list(vocabulary.bytes_of(token))}


def _usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
