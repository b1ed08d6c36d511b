"""What comes back from the inference thread. Every dialect turns these events into its own reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from warmlm.errors import RequestError
from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Logprob:
    token: int
    value: float
    top: Sequence[tuple[int, float]]  # the likeliest tokens at this position, with their log-probabilities


@dataclass(frozen=True)
class Text:
    choice: int
    text: str
    logprobs: tuple[Logprob, ...] = ()
    token: int = -1  # the latest token, which released this text


@dataclass(frozen=True)
class Reasoning:
    choice: int
    text: str


@dataclass(frozen=True)
class Call:
    """A whole tool call."""

    choice: int
    index: int  # among its choice's calls
    name: str
    arguments: JsonObject


@dataclass(frozen=True)
class PromptScores:
    choice: int
    logprobs: tuple[Logprob, ...]  # from the prompt's second token on


@dataclass(frozen=True)
class Embedding:
    choice: int  # the index of the input
    vector: "NDArray[np.float32]"


@dataclass(frozen=True)
class Score:
    choice: int  # the index of the document
    value: float


FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Finish:
    choice: int
    reason: FinishReason
    stop: str | None = None  # the stop string that ended the reply


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # of the completion's
    prefill_tps: float
    decode_tps: float
    first_token_ms: float
    drafted: int
    accepted: int
    output: tuple[int, ...] = ()  # from an outside engine, whose clients ask for the token ids


@dataclass(frozen=True)
class Failure:
    error: RequestError
    usage: Usage | None = None  # up to that point


# A request's last event is its `Usage` or a `Failure`.
Event = Text | Reasoning | Call | PromptScores | Embedding | Score | Finish | Usage | Failure

# A sink is called on the inference thread, so it must not block.
Sink = Callable[[Event], None]


@dataclass(frozen=True)
class Problem:
    """Why a model can't serve requests for now, as /health reports it."""

    status: str
    reason: str
    worker: str | None = None
