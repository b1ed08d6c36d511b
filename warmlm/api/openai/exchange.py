"""What OpenAI's chat and completions dialects have in common: errors, usage and the frame of a reply."""

import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from warmlm.api.parse.fields import Fields
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError
from warmlm.httpcore import sse
from warmlm.httpcore.json_body import dump_json
from warmlm.inference.events import Event, Failure, Finish, Logprob, Usage
from warmlm.inference.request import GenerateRequest
from warmlm.inference.served import ServedModel

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


def error_body(error: RequestError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def timings(usage: Usage) -> dict[str, Any]:
    return {
        name: getattr(usage, name) for name in ("prefill_tps", "decode_tps", "first_token_ms", "drafted", "accepted")
    }


def token_logprobs(vocabulary: Vocabulary, logprobs: Iterable[Logprob]) -> list[dict[str, Any]]:
    def entry(token: int, value: float) -> dict[str, Any]:
        return {"token": vocabulary.label_of(token), "logprob": value, "bytes": list(vocabulary.bytes_of(token))}

    return [entry(each.token, each.value) | {"top_logprobs": [entry(*top) for top in each.top]} for each in logprobs]


class OpenAIExchange:
    request: GenerateRequest
    refusal: RequestError | None = None
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, fields: Fields, served: ServedModel) -> None:
        self.stream = fields.flag("stream")
        self._include_usage = fields.object("stream_options").flag("include_usage")
        self._vocabulary = served.prompter.vocabulary
        self._frame = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": served.name}
        self._finished: set[int] = set()
        self._last_finish: dict[str, Any] | None = None

    @property
    def choices(self) -> range:
        return range(len(self.request.prompts) * self.request.n)

    def delta(self, event: Event) -> dict[str, Any] | None:
        """A chunk's choice for an event, if it has one."""
        raise NotImplementedError

    def silence(self, choice: int) -> dict[str, Any]:
        raise NotImplementedError

    def collect(self, choice: int, events: list[Event]) -> dict[str, Any]:
        raise NotImplementedError

    def heartbeat(self) -> bytes:
        return self.chunk([self.silence(next((each for each in self.choices if each not in self._finished), 0))])

    def translate(self, event: Event) -> Iterator[bytes]:
        if isinstance(event, Failure):
            yield sse.event(dump_json(error_body(event.error)))
        elif isinstance(event, Usage):
            yield self.chunk([self._last_finish], timings=timings(event))
            if self._include_usage:
                yield self.chunk([], usage=_usage(event), timings=timings(event))
        elif choice := self.delta(event):
            self._finished.update([event.choice] if isinstance(event, Finish) else [])
            if len(self._finished) < len(self.choices):
                yield self.chunk([choice])
            else:  # it waits for the timings, which follow at once
                self._last_finish = choice
        if isinstance(event, Failure | Usage):
            yield sse.event(b"[DONE]")

    def chunk(self, choices: list[Any], **more: Any) -> bytes:
        usage = {"usage": None} if self._include_usage else {}
        return sse.event(dump_json({**self._frame, "object": self.chunk_object, "choices": choices, **usage, **more}))

    def whole(self, events: list[Event]) -> dict[str, Any]:
        by_choice: list[list[Event]] = [[] for _ in self.choices]
        reply: dict[str, Any] = {**self._frame, "object": self.whole_object}
        for event in events:
            if isinstance(event, Usage):
                reply |= {"usage": _usage(event), "timings": timings(event)}
            elif not isinstance(event, Failure):
                by_choice[event.choice].append(event)
        return {**reply, "choices": [self.collect(choice, own) for choice, own in enumerate(by_choice)]}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
