"""The way of a request from its body to its reply, for every dialect. Start with service.py."""
