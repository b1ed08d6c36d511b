"""Runs the chat templates of Ollama's models, which are written in Go's text/template language."""

from warmlm.chat.templates.go.renderer import GoRenderer

__all__ = ["GoRenderer"]
