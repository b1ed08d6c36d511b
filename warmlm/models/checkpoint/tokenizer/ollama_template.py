"""Chooses an Ollama model's chat template as Ollama does: the Go template, the GGUF file's, or a built-in one."""

import logging
from typing import NoReturn

from warmlm.chat.formats.reasoning import reasoning_formats
from warmlm.chat.templates.template import FALLBACK, Template
from warmlm.models.checkpoint.base import Checkpoint

log = logging.getLogger("warmlm")

_BARE = "{{.Prompt}}"  # what Ollama gives a model that has no template, without its spaces
_LARGE_GEMMA_PARAMETERS = 10**10  # E4B has 8 billion with its embeddings, and the next size nearly 12


def ollama_template(checkpoint: Checkpoint, own: Template, start_token: str) -> Template:
    """Return a checkpoint's template. `own` is the one in its tokenizer, and `start_token` is its BOS text."""
    name = checkpoint.name
    modelfile = checkpoint.modelfile
    has_own = own.source != FALLBACK
    if modelfile.renderer:
        return own if has_own else _built_in(checkpoint, own)
    source = modelfile.template
    if not source or (has_own and "".join(source.split()) == _BARE):
        return own
    try:
        in_go = Template.from_go(source, start_token, own.special_tokens)
    except ValueError as error:
        return _refusing(f"the template of Ollama's {name} can't be read: {error}", own)
    return own if has_own and not modelfile.parser and _does_more(own, in_go) else in_go


def _built_in(checkpoint: Checkpoint, own: Template) -> Template:
    from warmlm.chat.templates.builtin import builtin_template

    renderer = checkpoint.modelfile.renderer
    if renderer == "gemma4":
        renderer += "-large" if checkpoint.parameter_count >= _LARGE_GEMMA_PARAMETERS else "-small"
    reason = f"Ollama's {checkpoint.name} has no template, but a format that is built into Ollama, {renderer[:40]!r}"
    return builtin_template(renderer, own.special_tokens) or _refusing(reason, own)


def _does_more(own: Template, in_go: Template) -> bool:
    """Return whether the file's template has more capabilities than the Go one, or handles tools better."""
    if len(_capabilities(own)) > len(_capabilities(in_go)):
        return _shows_calls(own) or not _shows_calls(in_go)
    has_the_same = _capabilities(own) == _capabilities(in_go)
    return has_the_same and own.traits.shows_tools and _shows_calls(own) and not _shows_calls(in_go)


def _capabilities(template: Template) -> set[str]:
    found = {"tools": template.traits.shows_tools, "thinking": reasoning_formats(template.traits.sample, ())}
    return {name for name, is_able in found.items() if is_able}


def _shows_calls(template: Template) -> bool:
    return template.traits.writes_calls and template.traits.shows_results


def _refusing(reason: str, own: Template) -> Template:
    """Return a template that refuses every chat, since any other prompt would be wrong. Raw prompts still work."""
    message = f"{reason}; start warmlm with --chat-template"
    log.warning("chats are refused: %s", message)

    def refuse(*messages: object, **variables: object) -> NoReturn:
        raise ValueError(message)

    return Template(refuse, "", own.special_tokens)
