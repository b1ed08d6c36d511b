"""This module has moved."""

from warmlm.api.monitor.metrics import MetricsRoute

__all__ = ["MetricsRoute"]
