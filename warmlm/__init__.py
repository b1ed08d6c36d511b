"""A small, fast LLM server on MLX. The command line and the HTTP routes are its public surface."""

__version__ = "0.1.0"
