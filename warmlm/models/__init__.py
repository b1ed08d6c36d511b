"""Turns a model's name into a model in memory. It knows nothing of requests."""
