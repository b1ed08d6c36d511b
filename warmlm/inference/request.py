"""The one request that every dialect builds, and the events that it gets back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from warmlm.chat.prompt import Prompt
from warmlm.errors import RequestError

if TYPE_CHECKING:
    from warmlm.inference.constraint import Constraint


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repetition_context_size: int = 0  # the latest tokens that the repetition penalty counts; 0 is all
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Unmasking:
    """For masked-diffusion models."""

    steps: int | None = None  # for the whole reply; None is one a token
    block_length: int = 32
    threshold: float | None = None  # of confidence, from which a mask is filled ahead of its turn
    block_cache: bool = False
    random: bool = False  # fills masks in a random order, and not the surest first


@dataclass(frozen=True)
class Request:
    prompts: tuple[Prompt, ...]
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1  # choices for each prompt; they are numbered prompt by prompt
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None for no logprobs at all
    constraint: "Constraint | None" = None  # the prompt's grammar, compiled
    thinking_budget: int | None = None  # tokens, after which a think block is closed for the model
    score_prompt: bool = False  # needs the logits of every prompt token, so the cache can't help
    unmasking: Unmasking = field(default_factory=Unmasking)
    embeds: bool = False  # each prompt gets an `Embedding`, and no reply
    dimensions: int | None = None  # to cut embeddings to

    def reply_limit(self, room: int, default: int | None = None) -> int:
        """Its cap, or `default` if it has none, within the tokens that are left."""
        cap = default if self.max_tokens is None else self.max_tokens
        return room if cap is None else min(room, cap)

    def refuse(self, reason: str, *lacking: str) -> None:
        """Raises if it asks for one of these fields, its own or its sampling's."""
        sampling, wants_json = self.sampling, any(prompt.reply_format.json_content for prompt in self.prompts)
        asked = {
            **vars(self),
            **vars(sampling),
            "temperature": sampling.temperature > 0 and sampling.top_k != 1,
            "repetition_penalty": sampling.repetition_penalty != 1,
            "top_logprobs": self.top_logprobs is not None,
        }
        params = {
            "top_logprobs": "logprobs",
            "thinking_budget": "thinking.budget_tokens",
            "score_prompt": "echo",
            "constraint": "response_format" if wants_json else "tools",
        }
        for name in filter(asked.__getitem__, lacking):
            param = params.get(name, name)
            raise RequestError(f"{param} can't be honoured as given: {reason}", param)


@dataclass(frozen=True)
class Logprob:
    token: int
    value: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Text:
    choice: int
    text: str
    logprobs: tuple[Logprob, ...] = ()
    token: int = -1  # the latest, which released this text


@dataclass(frozen=True)
class Reasoning:
    choice: int
    text: str


@dataclass(frozen=True)
class Call:
    choice: int
    index: int  # among its choice's calls
    name: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class PromptScores:
    choice: int
    logprobs: tuple[Logprob, ...]  # from the second token on


@dataclass(frozen=True)
class Embedding:
    choice: int
    vector: Any  # numpy's, in f32


FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Finish:
    choice: int
    reason: FinishReason
    stop: str | None = None  # the stop string that ended it


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # of those
    prefill_tps: float
    decode_tps: float
    first_token_ms: float
    drafted: int
    accepted: int
    output: tuple[int, ...] = ()  # from an outside engine, whose clients ask for the ids


@dataclass(frozen=True)
class Failure:
    error: RequestError
    usage: Usage | None = None  # up to that point


# A request's last event is its `Usage` or a `Failure`.
Event = Text | Reasoning | Call | PromptScores | Embedding | Finish | Usage | Failure
Sink = Callable[[Event], None]  # called on the inference thread, so it must not block
