"""The CPU fast path: C++ kernels as MLX primitives, and the Python that installs them in a model."""
