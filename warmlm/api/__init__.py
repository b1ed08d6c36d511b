"""The HTTP API and the bridge. Each dialect turns its own JSON into a request, and events into its own replies."""
