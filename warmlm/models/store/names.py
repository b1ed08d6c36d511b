"""The grammar of models' names, which every command and dialect shares. Importing this module is cheap."""

import os
import re
from urllib.parse import unquote

from warmlm import machine

UNNAMED = "unnamed"  # stands for the model of a stored file that does not name one
HUB_HOSTS = ("hf.co", "huggingface.co")  # Ollama's clients put one of these before a Hub id
_DEFAULT_TAG = ":latest"  # and they add this to a name that has no tag
OLLAMA_PREFIX = "ollama.com/"  # tells a user's model in Ollama's registry from a Hub id

_ON_HUB = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/([^?#]*?)/?(?:[?#].*)?")
_ON_OLLAMA = re.compile(r"(?:https?://)?(?:www\.|registry\.)?ollama\.(?:com|ai)/([^?#]*?)/?(?:[?#].*)?")
# The page of a repository's files, or of one of them. Another branch's is not matched, since a name has no revision.
_HUB_PAGE = re.compile(r"([^/]+/[^/]+)/(?:tree/main|(?:blob|resolve)/main/(.+\.gguf))")


def canonical_name(name: str) -> str:
    """Return the one form of a name that has several: without `:latest`, and without a host where none is needed."""
    if on_hub := _ON_HUB.fullmatch(name):
        page = _HUB_PAGE.fullmatch(on_hub[1])
        name = ":".join(filter(None, map(unquote, page.groups("")))) if page else on_hub[1]
    elif on_ollama := _ON_OLLAMA.fullmatch(name):
        name = on_ollama[1].removesuffix("/tags").removeprefix("library/")
        name = OLLAMA_PREFIX + name if "/" in name else name
    return name.removesuffix(_DEFAULT_TAG)


def names_hub(name: str) -> bool:
    """Return whether a name says that its model is on the Hub."""
    return bool(_ON_HUB.fullmatch(name))


def names_ollama(name: str) -> bool:
    """Return whether a name says that its model is in Ollama's registry."""
    return bool(_ON_OLLAMA.fullmatch(name))


def split_name(name: str) -> tuple[str, str | None]:
    """Return the repository and the GGUF tag in a name such as owner/repo:Q4_K_M."""
    repo, _, tag = canonical_name(name).partition(":")
    return repo, tag or None


def is_path(name: str) -> bool:
    """Return whether a name stands for something on this machine's disk, even if nothing is there."""
    repo, _ = split_name(name)
    looks_like_one = repo.startswith(("/", ".", "~")) or repo.count("/") > 1 or repo.endswith(".gguf")
    has_host = names_hub(name) or names_ollama(name)
    return (looks_like_one and not has_host) or os.path.exists(machine.user_path(name))
