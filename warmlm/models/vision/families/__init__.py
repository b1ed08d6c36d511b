"""Holds one module for each family of vision models, and the encoder layers that some of them share."""
