"""A runner computes one forward pass of a model."""
