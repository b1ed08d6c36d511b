"""Frames the replies of OpenAI's chat and completions routes, which differ only inside each choice."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial

from warmlm.api.parse.fields import Fields
from warmlm.api.pipeline.exchange import TextExchange, truncation_notice
from warmlm.api.pipeline.lazy_json import LazyList, encode_json
from warmlm.api.pipeline.reply import Choice, Reply, Update, new_id
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError
from warmlm.httpcore import sse
from warmlm.inference.events import Failure, Finish, Logprob, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject

_DONE = sse.event(b"[DONE]")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class OpenAIExchange(TextExchange):
    """The base of the chat and completions exchanges."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, fields: Fields, model: LoadedModel) -> None:
        self.stream = fields.flag("stream")
        self._include_usage = fields.object("stream_options").flag("include_usage")
        self._vocabulary = model.prompter.vocabulary
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model.name}
        self._last_finish: JsonObject | None = None

    @abstractmethod
    def empty_delta(self, choice: int) -> JsonObject:
        """Return a chunk's choice that adds nothing."""

    @abstractmethod
    def deltas(self, update: Update) -> Iterator[JsonObject]:
        """Yield a chunk's choice for each piece of content in an update."""

    @abstractmethod
    def content_of(self, choice: Choice) -> JsonObject:
        """Return the route's own fields of a finished choice."""

    @abstractmethod
    def logprobs_of(self, choice: Choice) -> JsonObject | None:
        """Return a finished choice's log-probabilities, if the request asked for them."""

    def text_of(self, choice: Choice) -> str:
        return choice.text

    def whole(self, reply: Reply) -> JsonObject:
        return {
            **self._head,
            "object": self.whole_object,
            "usage": _usage(reply.usage),
            **self._closing_fields(reply.usage),
            "choices": list(map(self._whole_choice, reply.choices)),
        }

    def frames(self, update: Update, reply: Reply) -> Iterator[bytes]:
        match update:
            case Failure(error):
                yield sse.event(encode_json(error_body(error)))
                yield _DONE
            case Usage():
                closing = self._closing_fields(update)
                yield self.chunk([self._last_finish], **closing)
                if self._include_usage:
                    yield self.chunk([], usage=_usage(update), **closing)
                yield _DONE
            case Finish(choice, reason):
                self._last_finish = self.empty_delta(choice) | {"finish_reason": reason}
                if _unfinished(reply):  # The last choice's finish is held back, to be sent with the timings.
                    yield self.chunk([self._last_finish])
            case _:
                yield from (self.chunk([delta]) for delta in self.deltas(update))

    def heartbeat(self, reply: Reply) -> bytes:
        return self.chunk([self.empty_delta((_unfinished(reply) or reply.first).index)])

    def chunk(self, choices: list[Json], **more: Json) -> bytes:
        """Frame one event of the stream."""
        usage = {"usage": None} if self._include_usage else {}
        return sse.event(encode_json({**self._head, "object": self.chunk_object, "choices": choices, **usage, **more}))

    def _whole_choice(self, choice: Choice) -> JsonObject:
        ending = {"logprobs": self.logprobs_of(choice), "finish_reason": choice.finish_reason}
        return {"index": choice.index, **self.content_of(choice), **ending}

    def _closing_fields(self, usage: Usage) -> JsonObject:
        return {"timings": timings(usage), **truncation_notice(self.request)}


def _unfinished(reply: Reply) -> Choice | None:
    return next((choice for choice in reply.choices if not choice.finish_reason), None)


def error_body(error: RequestError) -> JsonObject:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def timings(usage: Usage) -> JsonObject:
    return {
        "prefill_tps": usage.prefill_tps,
        "decode_tps": usage.decode_tps,
        "first_token_ms": usage.first_token_ms,
        "drafted": usage.drafted,
        "accepted": usage.accepted,
    }


def token_logprobs(vocabulary: Vocabulary, logprobs: Sequence[Logprob]) -> LazyList[Logprob]:
    """Write log-probabilities as the chat and Responses routes have them."""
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
