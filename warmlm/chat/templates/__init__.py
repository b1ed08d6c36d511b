"""Runs chat templates, finds out what each one takes, and reshapes a conversation to fit."""
