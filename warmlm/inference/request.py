"""What can be asked of a model. Every dialect builds one of these requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import RequestError

if TYPE_CHECKING:
    from warmlm.inference.sampling.grammar import Constraint

_GREEDY_BELOW = 1e-5  # a lower temperature is greedy, since dividing by it would overflow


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
    shared_window: bool = False  # whether the other two penalties count those tokens too, and not the whole reply
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW or self.top_k == 1

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def uses_window(self) -> bool:
        """Whether `repetition_context_size` limits one of the penalties that are in use."""
        is_in_use = self.penalizes if self.shared_window else self.repetition_penalty != 1
        return is_in_use and self.repetition_context_size != 0

    def updated(self, values: Mapping[str, Any]) -> "Sampling":
        """Return a copy with these fields changed."""
        return replace(self, **values)


@dataclass(frozen=True)
class Unmasking:
    """The options of masked diffusion."""

    steps: int | None = None  # for the whole reply; None is one for each token
    block_length: int = 32
    threshold: float | None = None  # of confidence, from which a mask is filled ahead of its turn
    block_cache: bool = False
    random: bool = False  # fills masks in a random order, and not the surest first


@dataclass(frozen=True)
class GenerateRequest:
    prompts: tuple[Prompt, ...]
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1  # choices for each prompt; they are numbered prompt by prompt
    max_tokens: int | None = None
    default_max_tokens: int | None = None  # the model's own, for a request that says nothing of a cap
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None for no logprobs at all
    constraint: "Constraint | None" = None  # the prompt's grammar, compiled
    thinking_budget: int | None = None  # tokens, after which a think block is closed for the model
    score_prompt: bool = False  # needs the logits of every prompt token, so the prefix cache can't help
    unmasking: Unmasking = field(default_factory=Unmasking)
    adapter: int = 0  # the number of a LoRA adapter, from 1 in the order of the settings
    cache_salt: str = ""  # only requests with the same salt share what is cached
    prediction: tuple[int, ...] = ()  # the client's guess at the reply, which drafts are taken from

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    def reply_limit(self, room: int, default: int | None = None) -> int:
        """The most tokens of a reply: `max_tokens`, or else a default, within the `room` left in the context."""
        cap = (self.default_max_tokens or default) if self.max_tokens is None else self.max_tokens
        return room if cap is None else min(room, cap)

    def refuse(self, reason: str, *features: str) -> None:
        """Raise if the request uses one of these features, which its engine lacks."""
        in_use = self._features_in_use()
        for feature in features:
            if in_use[feature]:
                param = self._param_of(feature)
                raise RequestError(f"{param} can't be honoured as given: {reason}", param)

    def _features_in_use(self) -> dict[str, bool]:
        sampling = self.sampling
        return {
            "temperature": sampling.temperature > 0 and sampling.top_k != 1,
            "presence_penalty": sampling.presence_penalty != 0,
            "frequency_penalty": sampling.frequency_penalty != 0,
            "repetition_penalty": sampling.repetition_penalty != 1,
            "repetition_context_size": sampling.uses_window,
            "logit_bias": bool(sampling.logit_bias),
            "top_logprobs": self.top_logprobs is not None,
            "ignore_eos": self.ignore_eos,
            "thinking_budget": bool(self.thinking_budget),
            "score_prompt": self.score_prompt,
            "constraint": self.constraint is not None,
        }

    def _param_of(self, feature: str) -> str:
        """The feature's name as a client wrote it."""
        if feature == "constraint":
            wants_json = any(prompt.reply_format.json_content for prompt in self.prompts)
            return "response_format" if wants_json else "tools"
        params = {"top_logprobs": "logprobs", "thinking_budget": "thinking.budget_tokens", "score_prompt": "echo"}
        return params.get(feature, feature)


@dataclass(frozen=True)
class EmbedRequest:
    """Each prompt gets one `Embedding`."""

    prompts: tuple[Prompt, ...]
    dimensions: int | None = None  # to cut the vectors to
    noun: ClassVar[str] = "embeddings"

    @property
    def choices(self) -> int:
        return len(self.prompts)


@dataclass(frozen=True)
class ScoreRequest:
    """Each prompt holds a query and one chunk of a document, and gets one `Score`."""

    prompts: tuple[Prompt, ...]
    noun: ClassVar[str] = "scores"

    @property
    def choices(self) -> int:
        return len(self.prompts)


Request = GenerateRequest | EmbedRequest | ScoreRequest
