"""Loads a model's tokenizer and its chat template."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.templates.template import FALLBACK, Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError, StartupError
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.files import read_json, read_text
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.checkpoint.tokenizer.ollama_template import ollama_template
from warmlm.models.checkpoint.tokenizer.pretrained import load_pretrained
from warmlm.models.checkpoint.tokenizer.turn_ends import end_tokens
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings
from warmlm.upstream import unwrap_tokenizer

log = logging.getLogger(__name__)

_PROBE = "<message>"


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    template: Template


def load_tokenizer(checkpoint: Checkpoint, settings: Settings) -> Tokenizer:
    """Load the checkpoint's tokenizer and template, or those that --tokenizer and --chat-template name."""
    source = open_checkpoint(settings.tokenizer, weights=False) if settings.tokenizer else checkpoint
    wrapper = load_pretrained(source, settings.trust_remote_code, settings.tokenizer_config)
    template = _load_template(wrapper, settings.chat_template, source.path)
    if checkpoint.kind is Kind.CHAT and not (settings.chat_template or settings.tokenizer):
        template = ollama_template(checkpoint, template, _start_token(wrapper))
    if template.source == FALLBACK and checkpoint.kind is Kind.CHAT:
        log.warning(
            "%s has no chat template, so chats are written as plain text; if it is a chat model, pass --chat-template",
            source.name,
        )
    vocabulary = Vocabulary(unwrap_tokenizer(wrapper), end_tokens(wrapper, checkpoint, template))
    vocabulary.memory_limit = settings.memory_limit
    return Tokenizer(vocabulary, template)


def check_draft_tokenizer(draft: Checkpoint, target: Vocabulary, settings: Settings) -> None:
    """Raise `StartupError` unless a draft model's tokens mean what the target's do."""
    wrapper = load_pretrained(draft, settings.trust_remote_code, {})
    own = Vocabulary(unwrap_tokenizer(wrapper), ())
    # Sizes of one family may differ in their added control tokens, and in nothing else.
    plain = set(range(max(len(own), len(target)))) - set(own.added.values()) - set(target.added.values())
    if any(own.bytes_of(token) != target.bytes_of(token) for token in plain):
        raise StartupError(f"--draft {draft.name} has another tokenizer; pick a small model of the same family.")


def _start_token(wrapper: TokenizerWrapper) -> str:
    """Return the text of the token that the tokenizer puts before a text, if it puts one."""
    return str(wrapper.bos_token) if wrapper.encode("a")[:1] == [wrapper.bos_token_id] else ""


def _load_template(wrapper: TokenizerWrapper, override: Path | None, folder: Path) -> Template:
    """Return the chat template. `folder` may have an image processor's, for a tokenizer that has none."""
    source = read_text(override).replace("\r\n", "\n") if override else wrapper.chat_template
    if source is None and wrapper.has_chat_template:  # a template written in Python
        return Template(partial(wrapper.apply_chat_template, tokenize=False), "")
    if source is None:
        source = read_json(folder / "chat_template.json").get("chat_template")
    try:
        template = Template.from_jinja(source, wrapper.special_tokens_map)
        if override and _PROBE not in template.apply(Conversation((Message("user", _PROBE),))):
            raise ValueError("it leaves the user's message out")
    except (ValueError, RequestError) as error:
        if override:
            raise StartupError(f"--chat-template {override} does not work: {error}.") from None
        raise StartupError(f"the chat template in {folder} does not work: {error}; pass --chat-template.") from None
    return template
