"""Renders a reply's Markdown for the web page. `tree.render` is the entry point."""
