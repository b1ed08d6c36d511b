"""This module has moved."""

from warmlm.api.parse.fields import Fields

__all__ = ["Fields"]
