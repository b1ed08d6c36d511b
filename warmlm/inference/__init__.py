"""The inference thread: model loading, scheduling, sampling and drafting."""
