"""Lets a model read images: `processor` turns a file into tokens and pixels, and a family's encoder embeds them.

The language model is always mlx-lm's, loaded as for text. Only `support` and `layout` are imported for a model that
reads none, so it needs no Pillow, which the `vision` extra installs.
"""
