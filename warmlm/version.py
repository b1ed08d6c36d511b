"""The release number. pyproject.toml repeats it."""

VERSION = "0.2.0"
