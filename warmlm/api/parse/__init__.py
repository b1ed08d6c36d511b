"""Reads the JSON of a request into typed values, in the parts that the dialects have in common."""
