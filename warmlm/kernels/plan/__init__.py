"""Turns MLX's graph of a model's pass over one token into a plan, which C++ replays. See docs/plan.md."""
