"""Reads GGUF files, the format of llama.cpp and Ollama, in place."""

from warmlm.upstream import defer_initialiser

defer_initialiser("gguf")  # a start needs only its constants, and the rest takes 40 ms to import
