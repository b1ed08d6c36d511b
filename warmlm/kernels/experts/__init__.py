"""Runs a mixture of experts that is larger than memory, by reading each expert from disk when it is chosen."""
