"""Tensor parallelism: one model across several machines. docs/workers.md has the design.

Each machine holds one shard of the model in a process of its own, which is called a rank. MLX joins only one ring in
a process's life, and waits for a silent peer for ever, so a rank must be something that can be killed and restarted.
"""
