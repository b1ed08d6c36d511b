"""Fits the inputs of an embedding model or a reranker into that model's context."""

from collections.abc import Callable, Mapping

from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import TRUNCATION_HINT
from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import ContextOverflow, RequestError

MAX_INPUTS = 2048


def fit_inputs(
    request: Fields, texts: Mapping[str, str], tokens_of: Callable[[str, str, bool], list[int]], truncate: bool
) -> tuple[Prompt, ...]:
    """Make a prompt of each named text. `tokens_of(text, name, cut)` cuts a long text, or raises `ContextOverflow`."""
    prompts = []
    for name, text in texts.items():
        request.stop_if_abandoned()
        try:
            prompts.append(Prompt(tokens_of(text, name, False)))
        except ContextOverflow as overflow:
            if not truncate:
                raise too_long(overflow) from None
            tokens = tokens_of(text, name, True)
            prompts.append(Prompt(tokens, dropped_tokens=max(1, overflow.tokens - len(tokens))))
    return tuple(prompts)


def too_long(overflow: ContextOverflow) -> RequestError:
    """Reword an overflow, so that it names the input and the remedy."""
    sizes = f"{overflow.tokens} tokens > {overflow.maximum} maximum"
    message = f"{overflow.param} is too long: {sizes}; split it, or, {TRUNCATION_HINT}"
    return RequestError(message, overflow.param, code=overflow.code)
