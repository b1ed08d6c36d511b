"""OpenAI's API, with the routes that other local servers have added to it."""

from warmlm.api.openai.exchange import OpenAIExchange

__all__ = ["OpenAIExchange"]
