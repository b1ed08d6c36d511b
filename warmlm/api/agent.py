"""This module has moved."""

from warmlm.api.parse.conversation import single

__all__ = ["single"]
