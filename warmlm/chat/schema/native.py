"""Asks llguidance about strings, so that a user's pattern never runs on a backtracking engine."""

import json
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from warmlm.chat.schema.limits import Budget, SchemaError
from warmlm.json_types import JsonObject

PARSER_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the conversation

_COMPILE_STEPS = 100


def reason_of(error: str) -> str:
    """Cuts one of llguidance's messages down to its cause."""
    lines = error.rpartition("failed to compile JSON schema: ")[2].strip().splitlines() or ["llguidance failed"]
    causes = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (causes or lines)[0][:200].rstrip(".:")


@cache
def _bytes_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class Strings:
    """Compiles the string schemas of one document, each once."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._matchers: dict[str, LLMatcher] = {}

    def exist(self, schema: JsonObject) -> bool:
        """Says whether any string fits the schema."""
        return not self._matcher(schema).is_error()

    def fits(self, schema: JsonObject, text: str) -> bool:
        self._budget.spend(1 + len(text) // 100)
        matcher = self._matcher(schema)
        tokens = list(json.dumps(text, ensure_ascii=False).encode(errors="replace"))
        return not matcher.is_error() and matcher.validate_tokens(tokens) == len(tokens)

    def _matcher(self, schema: JsonObject) -> LLMatcher:
        grammar = "start: %json " + json.dumps(schema)
        if grammar not in self._matchers:
            self._budget.spend(_COMPILE_STEPS + len(grammar) // 10)
            matcher = LLMatcher(_bytes_tokenizer(), grammar, log_level=0, limits=PARSER_LIMITS)
            if matcher.is_error() and "Unsatisfiable" not in matcher.get_error():
                raise SchemaError(f"its pattern can't be compiled: {reason_of(matcher.get_error())}")
            self._matchers[grammar] = matcher
        return self._matchers[grammar]
