"""Fits the inputs of an embedding model into its context, and logs what is cut from an encoder's inputs."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import TRUNCATION_HINT
from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import ContextOverflow, RequestError

if TYPE_CHECKING:
    from warmlm.models.encoders.embedding import EmbeddingRecipe

log = logging.getLogger("warmlm")

MAX_INPUTS = 2048


def fit_inputs(
    request: Fields, texts: Mapping[str, str], recipe: "EmbeddingRecipe", truncate: bool
) -> tuple[Prompt, ...]:
    """Make a prompt of each named text. One that is too long is refused, or with `truncate` loses its end."""
    prompts = []
    for name, text in texts.items():
        request.stop_if_abandoned()
        try:
            prompts.append(Prompt(recipe.tokens_of(text, name)))
        except ContextOverflow as overflow:
            if not truncate:
                raise _too_long(overflow) from None
            tokens = recipe.tokens_of(text, name, truncate=True)
            dropped = max(1, overflow.tokens - len(tokens))
            log_cut(name, dropped, recipe.name)
            prompts.append(Prompt(tokens, dropped_tokens=dropped))
    return tuple(prompts)


def log_cut(param: str, dropped_tokens: int, model_name: str) -> None:
    """Log a cut by its field and its size, never by its text. Most clients ignore the notice in the reply."""
    log.info("cut: %s lost its last %d tokens; model %r", param, dropped_tokens, model_name)


def _too_long(overflow: ContextOverflow) -> RequestError:
    """Reword an overflow, so that it names the input and the remedy."""
    sizes = f"{overflow.tokens} tokens > {overflow.maximum} maximum"
    message = f"{overflow.param} is too long: {sizes}; split it, or, {TRUNCATION_HINT}"
    return RequestError(message, overflow.param, code=overflow.code)
