"""The settings that `warmlm launch` gives each coding agent, one agent to a module."""
