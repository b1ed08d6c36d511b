"""HTTP/1.1 between bytes and requests. Standard library only; knows nothing of language models."""
