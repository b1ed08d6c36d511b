"""This module has moved."""

from warmlm.api.openai.completions import CompletionExchange

__all__ = ["CompletionExchange"]
