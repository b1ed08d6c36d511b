"""Autoregressive decoding, with continuous batching, chunked prefill and speculative decoding."""
