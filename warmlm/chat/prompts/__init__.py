"""Turns a conversation into a prompt's tokens."""
