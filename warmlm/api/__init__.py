"""The dialects: each turns its own requests into the engine's one request, and events into its replies."""
