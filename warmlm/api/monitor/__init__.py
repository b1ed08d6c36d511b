"""The routes that report on the server: its health, its metrics and its web page."""
