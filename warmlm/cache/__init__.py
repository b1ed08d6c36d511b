"""Which tokens are held, and their KV at rest: rows of opaque bytes in memory and on disk. No MLX."""
