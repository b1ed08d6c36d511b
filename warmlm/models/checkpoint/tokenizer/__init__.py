"""Loads a model's tokenizer and its chat template."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.templates.template import FALLBACK, Template
from warmlm.chat.tokenizer import PretrainedTokenizer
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

log = logging.getLogger("warmlm")

_PROBE = "<message>"


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    template: Template


def load_tokenizer(checkpoint: Checkpoint, settings: Settings) -> Tokenizer:
    """Load the checkpoint's tokenizer and template, or those that --tokenizer and --chat-template name."""
    source = checkpoint
    if settings.tokenizer:
        source = open_checkpoint(settings.tokenizer, weights=False, cache_root=settings.cache_root)
    pretrained = load_pretrained(source, settings, checkpoint)
    template = _load_template(pretrained, settings.chat_template, source.path)
    if checkpoint.kind is Kind.CHAT and not (settings.chat_template or settings.tokenizer):
        template = ollama_template(checkpoint, template, _start_token(pretrained))
    if template.source == FALLBACK and checkpoint.kind is Kind.CHAT:
        log.warning(
            "%s has no chat template, so chats are written as plain text; if it is a chat model, pass --chat-template",
            source.name,
        )
    vocabulary = Vocabulary(pretrained, end_tokens(pretrained, checkpoint, template))
    vocabulary.memory_limit = settings.memory_limit
    return Tokenizer(vocabulary, template)


def check_draft_tokenizer(draft: Checkpoint, target: Vocabulary, settings: Settings) -> None:
    """Raise `StartupError` unless a draft model's tokens mean what the target's do."""
    pretrained = load_pretrained(draft, replace(settings, tokenizer_config={}))
    own = Vocabulary(pretrained, ())
    # Sizes of one family may differ in their added control tokens, and in nothing else.
    plain = set(range(max(len(own), len(target)))) - set(own.added.values()) - set(target.added.values())
    if any(own.bytes_of(token) != target.bytes_of(token) for token in plain):
        raise StartupError(f"--draft {draft.name} has another tokenizer; pick a small model of the same family.")


def _start_token(pretrained: PretrainedTokenizer) -> str:
    """Return the text of the token that the tokenizer puts before a text, if it puts one."""
    return str(pretrained.bos_token) if pretrained.codec.encode("a", True)[:1] == [pretrained.bos_token_id] else ""


def _load_template(pretrained: PretrainedTokenizer, override: Path | None, folder: Path) -> Template:
    """Return the chat template. `folder` may have an image processor's, for a tokenizer that has none."""
    source = read_text(override).replace("\r\n", "\n") if override else pretrained.chat_template
    if source is None and pretrained.python_template:
        return Template(pretrained.python_template, "")
    if source is None:
        source = read_json(folder / "chat_template.json").get("chat_template")
    try:
        template = Template.from_jinja(source, pretrained.special_tokens_map)
        if override and _PROBE not in template.apply(Conversation((Message("user", _PROBE),))):
            raise ValueError("it leaves the user's message out")
    except (ValueError, RequestError) as error:
        if override:
            raise StartupError(f"--chat-template {override} does not work: {error}.") from None
        raise StartupError(f"the chat template in {folder} does not work: {error}; pass --chat-template.") from None
    return template
