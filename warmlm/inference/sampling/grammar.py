"""Keeps a reply inside its grammar, token by token, with llguidance."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmlm.chat.grammar import arguments_schema, json_grammar
from warmlm.chat.messages import Conversation
from warmlm.chat.prompt import Prompt
from warmlm.chat.vocabulary import Vocabulary, well_formed
from warmlm.errors import RequestError, one_line

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the conversation


class Constraint:
    def __init__(self, matcher: LLMatcher, eos: frozenset[int], width: int) -> None:
        self._matcher, self._eos, self._width = matcher, eos, width

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._eos, self._width)

    @property
    def error(self) -> RequestError | None:
        if not self._matcher.is_error():
            return None
        return RequestError(f"the schema could not be enforced to the end: {_reason(self._matcher.get_error())}")

    def allowed_start(self, draft: list[int]) -> list[int]:
        draft = draft[: next((index for index, token in enumerate(draft) if token in self._eos), len(draft))]
        return draft[: self._matcher.validate_tokens(draft)]

    def allowed(self, draft: list[int]) -> NDArray[np.bool_]:
        """Which tokens may follow those accepted and then `draft`."""
        if draft:
            self._matcher.consume_tokens(draft)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._width] > 0
        if draft:
            self._matcher.rollback(len(draft))
        return mask

    def accept(self, token: int) -> None:
        if token not in self._eos:  # with ignore_eos there are more of them
            self._matcher.consume_token(token)


class Grammars:
    """Compiles on the caller's thread, and without the GIL, so that no other request waits."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary, self._width = vocabulary, width
        self._lock = threading.Lock()
        self._tokenizers: dict[frozenset[int], LLTokenizer] = {}

    def compile(self, conversation: Conversation, prompt: Prompt, schema_param: str) -> Constraint | None:
        if prompt.grammar is None:
            return None
        tokenizer = self._tokenizer(self._vocabulary.special_within(prompt.reply_format.markers))
        matcher = LLMatcher(tokenizer, prompt.grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            # Compiling the schemas one by one shows whose fault it is.
            for param, name, schema in _schemas(conversation, schema_param):
                alone = LLMatcher(tokenizer, json_grammar(schema), log_level=0, limits=_LIMITS)
                if alone.is_error():
                    raise RequestError(f"{name} can't be enforced: {_reason(alone.get_error())}", param)
        elif prompt.begun and not matcher.consume_tokens(tokenizer.tokenize_str(well_formed(prompt.begun))):
            raise RequestError("the assistant's message to continue does not begin a valid reply", "messages")
        constraint = Constraint(matcher, self._vocabulary.eos, self._width)
        constraint.allowed([])  # the first mask builds tables that the others reuse
        if error := constraint.error:
            raise error
        return constraint

    def _tokenizer(self, shown: frozenset[int]) -> LLTokenizer:
        with self._lock:
            if shown not in self._tokenizers:
                wrapper = TokenizerWrapper(_Tokens(self._vocabulary, self._width, shown))
                eos = sorted(token for token in self._vocabulary.eos if token < self._width)
                self._tokenizers[shown] = LLTokenizer(wrapper, eos_token=eos)
            return self._tokenizers[shown]


class _Tokens:
    """The vocabulary as the stop detector sees it: markers are text, and other control tokens are not."""

    def __init__(self, vocabulary: Vocabulary, width: int, shown: frozenset[int]) -> None:
        self._vocabulary, self._hidden = vocabulary, (vocabulary.special - shown) | vocabulary.eos
        self._hidden |= {token for token in range(width) if not vocabulary.bytes_of(token)}
        self.eos_token_id, self.bos_token_id = min(vocabulary.eos), None
        self.special_token_ids = sorted(token for token in self._hidden if token < width)
        self.tokens = [vocabulary.bytes_of(token) or b"<unused %d>" % token for token in range(width)]
        self._by_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._vocabulary.encode_continuation(data.decode(errors="ignore"))
        if self._hidden.isdisjoint(tokens) and b"".join(map(self._vocabulary.bytes_of, tokens)) == data:
            return tokens
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]


def _schemas(conversation: Conversation, schema_param: str) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    if conversation.schema is not None:
        yield schema_param, f"the schema in {schema_param}", conversation.schema
    for tool in conversation.must_call or [tool for tool in conversation.tools if tool.strict]:
        yield "tools", f"the schema of the tool {tool.name}", arguments_schema(tool)


def _reason(error: str) -> str:
    reason = one_line(ValueError(error)).rpartition("failed to compile JSON schema: ")[2]
    # llguidance suggests an option that would let invalid replies through.
    return "oneOf has options that may overlap; use anyOf" if "coerce_one_of" in reason else reason
