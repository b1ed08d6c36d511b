"""The Python API: `Model`, and the replies and streams that it returns."""
