"""The grammar of models' names, which every command and dialect shares. Importing this module is cheap."""

_HUB_HOSTS = ("hf.co/", "huggingface.co/")  # Ollama's clients put one of these before a Hub id
_DEFAULT_TAG = ":latest"  # and they add this to a name that has no tag


def canonical_name(name: str) -> str:
    """Return the one form of a name that has several: without the Hub's host, and without `:latest`."""
    for host in _HUB_HOSTS:
        name = name.removeprefix(host)
    return name.removesuffix(_DEFAULT_TAG)
