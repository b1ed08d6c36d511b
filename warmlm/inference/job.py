"""A job: one request on its way through an engine, with its counts and times."""

import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from warmlm.errors import RequestError
from warmlm.inference.events import Failure, Sink, Usage
from warmlm.inference.metrics import Metrics
from warmlm.inference.request import GenerateRequest, Request

log = logging.getLogger("warmlm")

RequestT = TypeVar("RequestT", bound=Request)


class Job(Generic[RequestT]):
    """Any thread may call `cancel`. Everything else belongs to the inference thread.

    A background job has no client. It runs only while nothing else does, and is left out of the log and the metrics.
    """

    def __init__(
        self,
        request: RequestT,
        sink: Sink,
        wake: Callable[[], None],
        metrics: Metrics,
        *,
        model_name: str = "",
        background: bool = False,
    ) -> None:
        self.request = request
        self.sink = sink
        self.background = background
        self._model_name = model_name  # for the log
        self._wake = wake
        self._metrics = Metrics() if background else metrics

        self.prompts = list(request.prompts)  # an engine may tokenise one differently, to match the prefix cache
        self.admitted_choices = 0
        self.finished_choices = 0
        self.cancelled = False
        self.ended = False

        self.generated = 0
        self.reasoned = 0
        self.drafted = 0
        self.accepted = 0
        self._prefilled = 0
        self._from_memory = 0
        self._from_disk = 0
        self._changed_message: int | None = None

        self.submitted_at = time.perf_counter()
        self._started_at = 0.0
        self._first_token_at = 0.0
        self._last_token_at = 0.0
        self._writes_in_blocks = False

    def cancel(self) -> None:
        self.cancelled = True
        self._wake()

    def record_start(self, *, writes_in_blocks: bool = False) -> None:
        """Note that work has begun. A reply whose tokens come many at once has its speed counted from now."""
        self._started_at = self._started_at or time.perf_counter()
        self._writes_in_blocks = writes_in_blocks

    def record_cache_hit(self, from_memory: int, from_disk: int, changed_message: int | None) -> None:
        """Count a prompt's cached tokens. `changed_message` is where it parts from a longer cached prompt."""
        self._from_memory += from_memory
        self._from_disk += from_disk
        if changed_message is not None:
            self._changed_message = changed_message

    def record_prefill(self, tokens: int) -> None:
        if not self._first_token_at:
            self._prefilled += tokens

    def record_token(self) -> None:
        self._last_token_at = time.perf_counter()
        self._first_token_at = self._first_token_at or self._last_token_at
        self.generated += 1
        self._metrics.generated += 1

    def finish_choice(self, correct: Callable[[Usage], Usage] | None = None) -> None:
        """Count one choice as finished. The last one ends the job, with a usage that the engine may `correct`."""
        self.finished_choices += 1
        if self.finished_choices < self.request.choices:
            return
        usage = correct(self.usage()) if correct else self.usage()
        self._end("done", usage)
        self.sink(usage)

    def abandon(self) -> None:
        """End a job that was cancelled, or whose model is being stopped."""
        reason = "the request was cancelled" if self.cancelled else "the model was stopped"
        self.fail(RequestError(reason, status=503))

    def fail(self, error: Exception) -> None:
        """End the job with an error. Only a `RequestError` is shown to the client as it is."""
        if self.ended:
            return
        if not isinstance(error, RequestError):
            error = RequestError(f"the model failed with {type(error).__name__}; see the server's log", status=500)
        usage = self.usage()
        self._end("cancelled" if self.cancelled else "failed", usage)
        self.sink(Failure(error, usage))

    def usage(self) -> Usage:
        first_token_at = self._first_token_at or time.perf_counter()
        return Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in self.prompts),
            cached_tokens=self._from_memory + self._from_disk,
            completion_tokens=self.generated,
            reasoning_tokens=self.reasoned,
            prefill_tps=_rate(self._prefilled, first_token_at - self._started_at),
            decode_tps=self._decode_rate(),
            first_token_ms=round(1000 * (first_token_at - self.submitted_at), 1),
            drafted=self.drafted,
            accepted=self.accepted,
        )

    def _decode_rate(self) -> float:
        if not self.generated:
            return 0.0
        if self._writes_in_blocks:
            return _rate(self.generated, self._last_token_at - self._started_at)
        return _rate(self.generated - 1, self._last_token_at - self._first_token_at)

    def _end(self, outcome: str, usage: Usage) -> None:
        self.ended = True
        seconds = time.perf_counter() - self.submitted_at
        request: Request = self.request
        self._metrics.record(outcome, usage, seconds, embeds=not isinstance(request, GenerateRequest))
        if isinstance(request, GenerateRequest):
            summary = self._describe_reply(usage)
        else:
            inputs = f"{request.choices} inputs, {usage.prompt_tokens} tokens"
            summary = f"{request.noun} of {inputs}, in {1000 * seconds:.0f} ms"
        log.log(
            logging.DEBUG if self.background else logging.INFO, "%s: %s; model %r", outcome, summary, self._model_name
        )

    def _describe_reply(self, usage: Usage) -> str:
        cached = f"{self._from_memory} from memory, {self._from_disk} from disk"
        if usage.cached_tokens and self._changed_message is not None:
            cached += f", first change in messages[{self._changed_message}]"
        prompt = f"prompt {usage.prompt_tokens} ({cached}) at {usage.prefill_tps:.0f} tok/s"
        reply = f"reply {usage.completion_tokens} at {usage.decode_tps:.1f} tok/s"
        if usage.drafted:
            reply += f" ({usage.accepted} of {usage.drafted} drafted accepted)"
        return f"{prompt}; {reply}; first token {usage.first_token_ms:.0f} ms"


def _rate(tokens: int, seconds: float) -> float:
    return round(tokens / seconds, 2) if seconds > 0 else 0.0
