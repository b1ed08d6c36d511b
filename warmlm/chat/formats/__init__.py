"""Describes each way of writing reasoning and tool calls, and derives a reader, a writer and a grammar from it."""
