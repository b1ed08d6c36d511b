"""The KV cache of a running sequence, and its way to and from the prefix cache."""
