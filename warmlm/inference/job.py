"""A request inside the engine, and the sequence that each of its choices becomes."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from warmlm.cache.prefix_cache import Hit
from warmlm.cache.respell import Edit, apply_edits, move_positions
from warmlm.chat.prompt import Placed, Prompt
from warmlm.errors import RequestError
from warmlm.inference.events import Failure, Logprob, Sink, Usage
from warmlm.inference.metrics import Metrics
from warmlm.inference.request import EmbedRequest
from warmlm.inference.sampling.sampler import Sampler
from warmlm.inference.sampling.stop import StopDetector

if TYPE_CHECKING:
    from warmlm.inference.engines.decode.speculative.base import Draft
    from warmlm.inference.kv.state import Mark, SequenceCache

log = logging.getLogger("warmlm")


@dataclass(eq=False)
class Sequence:
    job: "Job"
    choice: int
    prompt: Prompt
    tokens: list[int]  # the prompt, then the reply so far
    limit: int  # on the reply's tokens
    sampler: Sampler
    detector: StopDetector
    checkpoints: list[int]  # where prefill pauses for a snapshot
    end_of_thinking: list[int]  # to force when the thinking budget is spent; empty if there is none
    hit: Hit | None = None  # while it is being read from disk
    state: "SequenceCache | None" = None  # None before the cached prefix is in, and after the end
    mark: "Mark | None" = None  # from before the latest pass
    kept: int = 0  # tokens that have been offered to the cache
    ahead: Any = None  # its next token, if a pass that is still running samples it
    draft: "Draft | None" = None
    prompt_scores: list[Logprob] = field(default_factory=list)
    features: dict[bytes, Any] = field(default_factory=dict)  # of its images, by digest
    number: int = field(default_factory=count().__next__)  # lower is older
    reserved: int = 0  # tokens that memory is set aside for; 0 while it waits for some
    caught_up: bool = False  # whether it has drawn a token since it got its state
    paused: bool = False  # whether it has ever had to give its memory up

    @property
    def key(self) -> list[int]:
        """Its tokens, as the cache knows them."""
        return self.prompt.key + self.tokens[len(self.prompt.tokens) :] if self.prompt.images else self.tokens

    def unseen(self) -> Iterator[Placed]:
        """The images that it has yet to compute, and that have to be encoded first."""
        images = self.prompt.images if self.prefilling else ()
        return (each for each in images if each.places[-1] >= self.computed and each.image.digest not in self.features)

    def embeddings(self, start: int, end: int) -> dict[int, Any]:
        """By position, for the images' tokens among these."""
        return {
            place: self.features[each.image.digest][index]
            for each in self.prompt.images
            for index, place in enumerate(each.places)
            if start <= place < end
        }

    @property
    def scoring(self) -> bool:
        return self.job.request.score_prompt and not self.generated

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def horizon(self) -> int:
        """How many tokens may be drawn before the host has to look at them."""
        budget = self.job.request.thinking_budget or 0
        limit = min(self.limit, budget) if self.end_of_thinking and self.generated < budget else self.limit
        return 1 if self.sampler.forced else limit - self.generated

    def append(self, token: int, logprob: Logprob | None) -> None:
        self.tokens.append(token)
        self.caught_up = True
        self.sampler.accept(token)
        self.job.note_token()
        self.detector.feed(token, logprob)
        self.job.reasoned += self.detector.thinking
        if self.generated == self.job.request.thinking_budget and self.detector.thinking:
            self.sampler.forced.extend(self.end_of_thinking)

    @property
    def computed(self) -> int:
        return self.state.length if self.state else 0

    @property
    def prefilling(self) -> bool:
        return self.state is not None and not self.caught_up

    @property
    def decoding(self) -> bool:
        return self.state is not None and self.caught_up


class Job:
    """Any thread may `cancel`. The rest belongs to the inference thread."""

    def __init__(self, request: Any, sink: Sink, wake: Callable[[], None], metrics: Metrics) -> None:
        self.request, self.sink, self._wake, self._metrics = request, sink, wake, metrics
        self.prompts = list(request.prompts)
        self.choices = request.choices
        self.admitted = self.finished = 0  # choices
        self.cancelled = self.ended = False
        self.in_blocks = False  # its tokens come many at once, so its speed is counted from its start
        self.generated = self.reasoned = self.drafted = self.accepted = 0
        self._submitted = time.perf_counter()
        self._started = self._first_token = self._last_token = 0.0
        self._from_memory = self._from_disk = self._prefilled = 0
        self._differs_in: int | None = None

    def cancel(self) -> None:
        self.cancelled = True
        self._wake()

    def note_begun(self) -> None:
        self._started = self._started or time.perf_counter()

    def note_start(self, sequence: Sequence, hit: Hit) -> None:
        self.note_begun()
        if sequence.choice % self.request.n == 0 and not sequence.paused:  # usage counts each prompt once
            self._from_memory += hit.from_memory
            self._from_disk += hit.length - hit.from_memory
            ends = sequence.prompt.message_ends
            if hit.differs_at is not None and (message := bisect_right(ends, hit.differs_at)) < len(ends):
                self._differs_in = message

    def note_prefill(self, count: int) -> None:
        self._prefilled += 0 if self._first_token else count

    def note_token(self) -> None:
        self._last_token = time.perf_counter()
        self._first_token = self._first_token or self._last_token
        self.generated += 1
        self._metrics.generated += 1

    def finish_choice(self, **known: Any) -> None:
        """The last ends the job. `known` are fields of its usage."""
        self.finished += 1
        if self.finished == self.choices:
            self._end("done", usage := replace(self.usage(), **known))
            self.sink(usage)

    def abandon(self) -> None:
        self.fail(RequestError("the request was cancelled" if self.cancelled else "the server is stopping", status=503))

    def crash(self, error: Exception) -> None:
        unforeseen = RequestError(f"the model failed with {type(error).__name__}; see the server's log", status=500)
        self.fail(error if isinstance(error, RequestError) else unforeseen)

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self._end("cancelled" if self.cancelled else "failed", usage := self.usage())
            self.sink(Failure(error, usage))

    def usage(self) -> Usage:
        first = self._first_token or time.perf_counter()
        decoding = self._last_token and self._last_token - (self._started if self.in_blocks else self._first_token)
        return Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in self.prompts),
            cached_tokens=self._from_memory + self._from_disk,
            completion_tokens=self.generated,
            reasoning_tokens=self.reasoned,
            prefill_tps=round(self._prefilled / (first - self._started), 2) if self._prefilled else 0.0,
            decode_tps=round((self.generated - (not self.in_blocks)) / decoding, 2) if decoding else 0.0,
            first_token_ms=round(1000 * (first - self._submitted), 1),
            drafted=self.drafted,
            accepted=self.accepted,
        )

    def _end(self, outcome: str, usage: Usage) -> None:
        self.ended, seconds = True, time.perf_counter() - self._submitted
        self._metrics.record(outcome, usage, seconds, embeds=isinstance(self.request, EmbedRequest))
        if isinstance(self.request, EmbedRequest):
            log.info(
                "%s: embeddings of %d inputs, %d tokens, in %.0f ms",
                outcome,
                self.choices,
                usage.prompt_tokens,
                1000 * seconds,
            )
            return
        partial = usage.cached_tokens and self._differs_in is not None
        log.info(
            "%s: prompt %d (%d from memory, %d from disk%s) at %.0f tok/s; "
            "reply %d at %.1f tok/s%s; first token %.0f ms",
            outcome,
            usage.prompt_tokens,
            self._from_memory,
            self._from_disk,
            f", first change in messages[{self._differs_in}]" if partial else "",
            usage.prefill_tps,
            usage.completion_tokens,
            usage.decode_tps,
            f" ({usage.accepted} of {usage.drafted} drafted accepted)" if usage.drafted else "",
            usage.first_token_ms,
        )


def respelled(prompt: Prompt, edits: tuple[Edit, ...]) -> Prompt:
    return replace(
        prompt,
        tokens=apply_edits(prompt.tokens, edits),
        message_ends=tuple(move_positions(prompt.message_ends, edits)),
        checkpoints=tuple(move_positions(prompt.checkpoints, edits)),
        replies=(),
        images=tuple(replace(each, start=move_positions([each.start], edits)[0]) for each in prompt.images),
    )
