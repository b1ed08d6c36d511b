"""Finds the token that ends a reply, which many checkpoints leave out of `eos_token_id`."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.template import Template
from warmlm.errors import RequestError
from warmlm.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    from mlx_lm.tokenizer_utils import TokenizerWrapper

# These end a reply in every model that has them.
KNOWN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|call|>",
    "<|return|>",
)
# In the formats that have one of these tokens, a reply is several messages, and <|end|> closes only one of them.
_SEVERAL_MESSAGES = ("<|channel|>", "<|content|>")

_QUESTION = Message("user", "<question>")
_FOLLOW_UP = Message("user", "<follow-up>")
_REPLY = Message("assistant", "<reply>", reasoning="<thought>")


def end_tokens(wrapper: "TokenizerWrapper", checkpoint: Checkpoint, template: Template) -> set[int]:
    """Return the tokens that end a reply: those that the files state, the well-known ones, and the template's."""
    added = {token.content: index for index, token in wrapper.added_tokens_decoder.items()}
    ends = set(wrapper.eos_token_ids) | checkpoint.config.eos_token_ids
    ends.update(added[text] for text in KNOWN_ENDS if text in added)
    closer = unstated_end(template, added, known=[text for text, token in added.items() if token in ends])
    if closer:
        ends.add(added[closer])
    return ends or {wrapper.sep_token_id} - {None}  # BERT has only that


def unstated_end(template: Template, added: Collection[str], known: Collection[str]) -> str | None:
    """Return the added token with which the template closes a reply, unless it closes it with a known end.

    A token's name can't decide this: Phi-3's <|end|> ends the reply, and gpt-oss's closes a thought.
    """
    between_turns = _text_between(template, (_QUESTION, _REPLY, _FOLLOW_UP), _REPLY.content, _FOLLOW_UP.content)
    if any(end in between_turns for end in known):
        return None
    candidates = [text for text in added if text.strip() and between_turns.lstrip().startswith(text)]
    closer = max(candidates, key=len, default=None)
    if closer is None or (closer == "<|end|>" and any(text in added for text in _SEVERAL_MESSAGES)):
        return None
    within_reply = _text_between(template, (_QUESTION, _REPLY), str(_REPLY.reasoning), _REPLY.content)
    return None if closer in within_reply else closer


def _text_between(template: Template, messages: tuple[Message, ...], first: str, second: str) -> str:
    """Return what the template writes between two of the messages' texts, or nothing if it does not show both."""
    try:
        text = template.apply(Conversation(messages), generation_prompt=False)
    except RequestError:
        return ""
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""
