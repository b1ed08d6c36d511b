"""The grammar of models' names, which every command and dialect shares. Importing this module is cheap."""

import os

from warmlm import machine

UNNAMED = "unnamed"  # stands for the model of a stored file that does not name one
HUB_HOSTS = ("hf.co", "huggingface.co")  # Ollama's clients put one of these before a Hub id
_DEFAULT_TAG = ":latest"  # and they add this to a name that has no tag


def canonical_name(name: str) -> str:
    """Return the one form of a name that has several: without the Hub's host, and without `:latest`."""
    for host in HUB_HOSTS:
        name = name.removeprefix(f"{host}/")
    return name.removesuffix(_DEFAULT_TAG)


def split_name(name: str) -> tuple[str, str | None]:
    """Return the repository and the GGUF tag in a name such as owner/repo:Q4_K_M."""
    repo, _, tag = canonical_name(name).partition(":")
    return repo, tag or None


def is_path(name: str) -> bool:
    """Return whether a name stands for something on this machine's disk, even if nothing is there."""
    repo, _ = split_name(name)
    looks_like_one = repo.startswith(("/", ".", "~")) or repo.count("/") > 1 or repo.endswith(".gguf")
    return looks_like_one or os.path.exists(machine.user_path(name))
