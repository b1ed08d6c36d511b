"""Turns a model's files into a normalised config, tensors and a tokenizer."""
