"""Autoregressive decoding, with continuous batching, chunked prefill, prefix caching and speculative decoding."""
