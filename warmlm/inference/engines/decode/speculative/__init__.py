"""Speculative decoding: a drafter guesses the next tokens, and one forward pass verifies them."""
