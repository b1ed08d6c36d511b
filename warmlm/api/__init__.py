"""The HTTP API and the bridge. Each dialect turns its own JSON into a request, and a typed reply into its own JSON."""
