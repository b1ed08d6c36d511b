"""Masked diffusion: a reply starts as masks, and each forward pass fills some of them."""
