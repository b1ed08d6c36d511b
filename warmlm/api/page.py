"""The page's routes have moved to `monitor/page.py`."""

from warmlm.api.monitor.page import FILES, Page

__all__ = ["FILES", "Page"]
