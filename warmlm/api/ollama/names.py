"""Reads and writes models' names as Ollama's clients do."""

from warmlm.api.parse.fields import Fields


def read_model_name(fields: Fields) -> str | None:
    """Read `model`, or its older form `name`. Ollama's own program sends both, and leaves one of them empty."""
    return fields.string("model") or fields.string("name") or None


def tagged(name: str) -> str:
    """Return a name with a tag. Apps add `:latest` to a name that has none before they look for it in a listing."""
    return name if ":" in name else f"{name}:latest"
