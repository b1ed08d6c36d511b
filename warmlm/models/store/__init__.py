"""Turns a model's name into files, and keeps track of what each model takes on disk. It does not import MLX."""
