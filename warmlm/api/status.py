"""This module has moved."""

from warmlm.api.monitor.health import Status

__all__ = ["Status"]
