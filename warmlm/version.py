"""The release number, which pyproject.toml repeats, and the version of the arithmetic."""

VERSION = "0.2.0"

# Raise this when a change to a kernel, a plan or a model's correction changes any KV. Stored KV is then recomputed.
ARITHMETIC_VERSION = 1
