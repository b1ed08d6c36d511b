"""Folds a request's events into one typed reply. The dialects, the bridge and the Python API only translate it."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from warmlm.inference.events import (
    Call,
    Embedding,
    Event,
    Failure,
    Finish,
    FinishReason,
    Logprob,
    PromptScores,
    Reasoning,
    Score,
    Text,
    Usage,
)
from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


@dataclass
class Passage:
    """An unbroken run of reasoning, or of text."""

    is_reasoning: bool
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True)
class CallPart:
    """A tool call, with the id that the client is given."""

    id: str
    index: int  # among its choice's calls
    name: str
    arguments: JsonObject


Part = Passage | CallPart


@dataclass(frozen=True)
class PartStart:
    choice: int
    index: int  # among its choice's parts
    part: Part


@dataclass(frozen=True)
class PartEnd:
    choice: int
    index: int
    part: Part


# What a stream is told: each event, between the start and the end of the part that it belongs to.
Update = PartStart | PartEnd | Event


@dataclass
class Choice:
    """One completion, or the result for one input of an embedding model or a reranker."""

    index: int
    parts: list[Part] = field(default_factory=list)  # in the order in which the model wrote them
    prompt_scores: tuple[Logprob, ...] | None = None
    finish_reason: FinishReason | None = None
    stop: str | None = None  # the stop string that ended it
    vector: "NDArray[np.float32]" = field(init=False)
    score: float = field(init=False)

    @property
    def text(self) -> str:
        return "".join(passage.text for passage in self._passages if not passage.is_reasoning)

    @property
    def reasoning(self) -> str:
        return "".join(passage.text for passage in self._passages if passage.is_reasoning)

    @property
    def logprobs(self) -> list[Logprob]:
        return [logprob for passage in self._passages for logprob in passage.logprobs]

    @property
    def calls(self) -> list[CallPart]:
        return [part for part in self.parts if isinstance(part, CallPart)]

    @property
    def open_passage(self) -> Passage | None:
        last = self.parts[-1] if self.parts else None
        return last if isinstance(last, Passage) and last.status == "in_progress" else None

    @property
    def _passages(self) -> Iterator[Passage]:
        return (part for part in self.parts if isinstance(part, Passage))


class Reply:
    """A reply as it grows. `usage` is set by the last event."""

    usage: Usage

    def __init__(
        self, choices: int, name_call: Callable[[Call], str] = lambda _: new_id("call_"), *, streamed: bool = False
    ) -> None:
        """`name_call` gives a tool call its id. To bound its memory, a `streamed` reply keeps only its first choice."""
        self.choices = [Choice(index) for index in range(choices)]
        self._name_call = name_call
        self._kept_choices = 1 if streamed else choices

    @property
    def first(self) -> Choice:
        return self.choices[0]

    def add(self, event: Event) -> list[Update]:
        """Fold in the next event, and return what a stream is told of it."""
        match event:
            case Text() | Reasoning():
                return self._add_text(self.choices[event.choice], event)
            case Call():
                return self._add_call(self.choices[event.choice], event)
            case Finish():
                return self._finish(self.choices[event.choice], event)
            case PromptScores(choice, logprobs) if choice < self._kept_choices:
                self.choices[choice].prompt_scores = logprobs
            case Embedding(choice, vector):
                self.choices[choice].vector = vector
            case Score(choice, value):
                self.choices[choice].score = value
            case Usage():
                self.usage = event
            case Failure():
                for unfinished in self.choices:
                    _close(unfinished, "incomplete")
        return [event]

    def add_all(self, events: Iterable[Event]) -> None:
        """Fold in a request's events, up to its `Usage`. Raise the error of a `Failure`."""
        for event in events:
            if isinstance(event, Failure):
                raise event.error
            self.add(event)
            if isinstance(event, Usage):
                return

    def _add_text(self, choice: Choice, event: Text | Reasoning) -> list[Update]:
        updates: list[Update] = []
        is_reasoning = isinstance(event, Reasoning)
        passage = choice.open_passage
        if passage is None or passage.is_reasoning != is_reasoning:
            passage = Passage(is_reasoning)
            updates = _start(choice, passage)
        if choice.index < self._kept_choices:
            passage.pieces.append(event.text)
            passage.logprobs += event.logprobs if isinstance(event, Text) else ()
        return [*updates, event]

    def _add_call(self, choice: Choice, event: Call) -> list[Update]:
        call = CallPart(self._name_call(event), event.index, event.name, dict(event.arguments))
        updates = _start(choice, call)
        return [*updates, event, PartEnd(choice.index, len(choice.parts) - 1, call)]

    def _finish(self, choice: Choice, event: Finish) -> list[Update]:
        choice.finish_reason = event.reason
        choice.stop = event.stop
        return [*_close(choice, "incomplete" if event.reason == "length" else "completed"), event]


def _start(choice: Choice, part: Part) -> list[Update]:
    updates = _close(choice, "completed")
    choice.parts.append(part)
    return [*updates, PartStart(choice.index, len(choice.parts) - 1, part)]


def _close(choice: Choice, status: Literal["completed", "incomplete"]) -> list[Update]:
    passage = choice.open_passage
    if passage is None:
        return []
    passage.status = status
    return [PartEnd(choice.index, len(choice.parts) - 1, passage)]
