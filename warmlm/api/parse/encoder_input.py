"""Fits one input of an embedding model or a reranker into that model's context."""

from collections.abc import Callable

from warmlm.api.parse.options import TRUNCATION_HINT
from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import ContextOverflow, RequestError


def fit_input(tokens_of: Callable[[bool], list[int]], truncate: bool) -> Prompt:
    """Make the prompt of one input. `tokens_of(cut)` raises `ContextOverflow` for a long input, unless `cut` is set."""
    try:
        return Prompt(tokens_of(False))
    except ContextOverflow as overflow:
        if not truncate:
            raise too_long(overflow) from None
        tokens = tokens_of(True)
        return Prompt(tokens, dropped_tokens=max(1, overflow.tokens - len(tokens)))


def too_long(overflow: ContextOverflow) -> RequestError:
    """Reword an overflow, so that it names the input and the remedy."""
    sizes = f"{overflow.tokens} tokens > {overflow.maximum} maximum"
    message = f"{overflow.param} is too long: {sizes}; split it, or, {TRUNCATION_HINT}"
    return RequestError(message, overflow.param, code=overflow.code)
