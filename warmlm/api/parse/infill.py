"""Makes the prompt for filling in the middle of a text, and cuts it to fit if the request allows that."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import ContextOverflow

if TYPE_CHECKING:
    from warmlm.chat.prompts.prompter import Prompter

_CHARACTERS_A_TOKEN = 4  # typical of source code
_REPLY_SHARE = 8  # A truncated prompt leaves one eighth of the context for the reply.


def infill_prompt(
    prompter: "Prompter", prefix: str, suffix: str, files: Sequence[tuple[str, str]] = (), *, truncate: bool
) -> Prompt:
    """Make the prompt. To fit, it loses the other files, and then the text that is farthest from the cursor."""
    try:
        return prompter.infill(prefix, suffix, files)
    except ContextOverflow as overflow:
        shorter = _near_cursor(prompter, prefix, suffix) if truncate else None
        if shorter is None:
            raise
        return replace(shorter, dropped_tokens=overflow.tokens - len(shorter.tokens))


def _near_cursor(prompter: "Prompter", prefix: str, suffix: str) -> Prompt | None:
    longest = prompter.maximum - prompter.maximum // _REPLY_SHARE
    step = prompter.maximum * _CHARACTERS_A_TOKEN // 2
    while step:
        # The start moves in whole steps, so that typing at the cursor keeps hitting the prefix cache.
        start = max(0, len(prefix) // step - 1) * step
        with suppress(ContextOverflow):
            prompt = prompter.infill(prefix[start:], suffix[: step // 2])
            if len(prompt.tokens) <= longest:
                return prompt
        step //= 2
    return None
