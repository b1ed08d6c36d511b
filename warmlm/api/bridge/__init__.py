"""`warmlm bridge` serves a model to a parent process over stdin and stdout. docs/programs.md has the protocol."""

from warmlm.api.bridge.calls import Bridge

__all__ = ["Bridge"]
