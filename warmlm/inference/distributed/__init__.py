"""One model across several machines. docs/workers.md has the design.

Each machine's share, its rank, runs in a process of its own: MLX joins only one ring in a process's life, and waits
for a silent peer for ever.
"""
