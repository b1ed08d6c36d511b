"""Ollama's dialect: the routes under /api/."""
