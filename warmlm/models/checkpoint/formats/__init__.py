"""Reads the weights that other libraries quantise: FP8, GPTQ, AWQ and compressed-tensors."""
