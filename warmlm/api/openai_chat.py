"""This module has moved."""

from warmlm.api.openai.chat import ChatExchange

__all__ = ["ChatExchange"]
