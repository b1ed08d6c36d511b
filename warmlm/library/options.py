"""The types of the options that `Model`'s methods take. They are the fields of the HTTP API."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

# A plain function, or a tool as OpenAI's API has it.
ToolLike = Callable[..., object] | Mapping[str, Any]


class EmbedOptions(TypedDict, total=False):
    model: str | None
    dimensions: int | None
    truncate: bool | None


class _GenerationOptions(TypedDict, total=False):
    model: str | None  # the name of an adapter
    max_tokens: int | None
    max_completion_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    truncate: bool | None
    cache_salt: str | None
    n: Literal[1] | None

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    repetition_context_size: int | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    logit_bias: dict[str, float] | None

    # For masked diffusion.
    steps: int | None
    block_length: int | None
    threshold: float | None
    block_cache: bool | None
    remasking: Literal["low_confidence", "random"] | None


class CompleteOptions(_GenerationOptions, total=False):
    suffix: str | None
    echo: bool | None
    logprobs: int | None


class ChatOptions(_GenerationOptions, total=False):
    system: str | None
    tools: Sequence[ToolLike] | None
    tool_choice: Literal["auto", "none", "required"] | ToolLike | None
    parallel_tool_calls: bool | None
    prediction: dict[str, Any] | None

    enable_thinking: bool | None
    reasoning_effort: str | None
    reasoning_budget_tokens: int | None
    verbosity: Literal["low", "medium", "high"] | None
    chat_template_kwargs: dict[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None

    logprobs: bool | None
    top_logprobs: int | None
