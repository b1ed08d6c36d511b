"""Fits one input of an embedding model or a reranker into that model's context."""

from collections.abc import Callable

from warmlm.api.parse.options import TRUNCATION_HINT
from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import ContextOverflow, RequestError


def fit_input(name: str, tokens_of: Callable[[bool], list[int]], truncate: bool) -> Prompt:
    """Make the prompt of the input `name`. `tokens_of` is told whether to cut, and else raises `ContextOverflow`."""
    try:
        return Prompt(tokens_of(False))
    except ContextOverflow as overflow:
        if not truncate:
            sizes = f"{overflow.tokens} tokens > {overflow.maximum} maximum"
            message = f"{name} is too long: {sizes}; split it, or, {TRUNCATION_HINT}"
            raise RequestError(message, name, code=overflow.code) from None
        tokens = tokens_of(True)
        return Prompt(tokens, dropped_tokens=max(1, overflow.tokens - len(tokens)))
