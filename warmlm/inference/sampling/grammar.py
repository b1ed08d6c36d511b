"""Keeps a reply inside its grammar, token by token, with llguidance."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from warmlm.chat.messages import Conversation
from warmlm.chat.prompts.prompt import Prompt
from warmlm.chat.schema import SchemaError, arguments_schema, json_rule
from warmlm.chat.schema.native import PARSER_LIMITS, reason_of
from warmlm.chat.schema.unique import Allows, UniqueItems, add_probes
from warmlm.chat.vocabulary import Vocabulary, well_formed
from warmlm.errors import RequestError
from warmlm.json_types import JsonObject


class TokenTable:
    """The vocabulary as the stop detector sees it: markers are text, and other control tokens are not.

    llguidance reads the public attributes, and calls the table to tokenise the text that a grammar forces.
    """

    def __init__(self, vocabulary: Vocabulary, width: int, shown: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self.eos = vocabulary.eos
        self.probe = width  # one past the model's logits, so that no model can write it
        token_bytes = [vocabulary.bytes_of(token) for token in range(width)] + [b""]
        unused = {token for token, data in enumerate(token_bytes) if not data}
        self._hidden = (vocabulary.special - shown) | vocabulary.eos | unused
        self.eos_token_id = min(vocabulary.eos)
        self.bos_token_id = None
        self.special_token_ids = sorted(token for token in self._hidden if token <= width)
        self.tokens = [data or b"<unused %d>" % token for token, data in enumerate(token_bytes)]
        self._by_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._vocabulary.encode_continuation(data.decode(errors="ignore"))
        if self._hidden.isdisjoint(tokens) and b"".join(map(self._vocabulary.bytes_of, tokens)) == data:
            return tokens
        return self.bytewise(data)

    def bytewise(self, data: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]

    def starting_with(self, data: bytes) -> list[int]:
        def beginning(token: int) -> bytes:
            return self.tokens[token][: len(data)]

        first = bisect_left(self._in_text_order, data, key=beginning)
        return self._in_text_order[first : bisect_right(self._in_text_order, data, first, key=beginning)]

    @cached_property
    def _in_text_order(self) -> list[int]:
        return sorted(range(self.probe), key=self.tokens.__getitem__)


class Constraint:
    """Follows one reply through its grammar, and says which tokens may come next."""

    def __init__(self, matcher: LLMatcher, table: TokenTable) -> None:
        self._matcher = matcher
        self._table = table

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._table)

    @property
    def error(self) -> RequestError | None:
        if not self._matcher.is_error():
            return None
        return RequestError(f"the schema could not be enforced to the end: {reason_of(self._matcher.get_error())}")

    def allowed_start(self, draft: list[int]) -> list[int]:
        """Returns the draft up to its first token that the grammar forbids, or that would end the reply."""
        draft = list(takewhile(lambda token: token not in self._table.eos, draft))
        return draft[: self._matcher.validate_tokens(draft)]

    def forced_tokens(self) -> list[int]:
        """Returns the usual tokens of the text that must come next. The model may still split that text otherwise."""
        return [token for token in self._matcher.compute_ff_tokens() if token < self._table.probe]

    def allowed(self, draft: list[int]) -> NDArray[np.bool_]:
        """Returns the mask of the tokens that may follow those accepted and then `draft`."""
        if draft:
            self._matcher.consume_tokens(draft)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._table.probe] > 0
        if draft:
            self._matcher.rollback(len(draft))
        return mask

    def accept(self, token: int) -> None:
        if token not in self._table.eos:  # with ignore_eos, the reply goes on after one
            self._matcher.consume_token(token)


class UniqueItemsConstraint(Constraint):
    """Also keeps the items of some arrays distinct, by parsing the JSON that holds them."""

    def __init__(self, matcher: LLMatcher, table: TokenTable, schemas: list[JsonObject]) -> None:
        super().__init__(matcher, table)
        self._schemas = schemas
        self._reader: UniqueItems | None = None  # set while the reply is inside such a value
        self._has_failed = False

    def copy(self) -> "UniqueItemsConstraint":
        twin = UniqueItemsConstraint(self._matcher.deep_copy(), self._table, self._schemas)
        twin._reader = self._reader and self._reader.copy()
        return twin

    @property
    def error(self) -> RequestError | None:
        if self._has_failed:
            return RequestError("the schema could not be enforced to the end: the model repeated one of uniqueItems")
        return super().error

    def allowed_start(self, draft: list[int]) -> list[int]:
        draft = super().allowed_start(draft)
        ahead = self.copy()
        for index, token in enumerate(draft):
            if token in ahead._forbidden():
                return draft[:index]
            ahead.accept(token)
        return draft

    def allowed(self, draft: list[int]) -> NDArray[np.bool_]:
        ahead = self.copy() if draft else self
        for token in draft:
            ahead.accept(token)
        mask = Constraint.allowed(ahead, [])
        narrowed = mask.copy()
        narrowed[ahead._forbidden()] = False
        return narrowed if narrowed.any() else mask  # if only a duplicate is possible, `error` reports it

    def accept(self, token: int) -> None:
        is_valid = token not in self._table.eos and self._matcher.validate_tokens([token])
        data = self._table.tokens[token] if is_valid else b""
        for index, byte in enumerate(data):
            if self._reader is None and byte in b"[{":
                self._reader = self._reader_after(data[:index])
            if self._reader is not None:
                self._reader.read(byte, partial(self._checker_after, data[: index + 1]))
                self._has_failed |= self._reader.has_duplicate
                if self._reader.is_complete:
                    self._reader = None
        super().accept(token)

    def _forbidden(self) -> list[int]:
        texts = self._reader.forbidden() if self._reader else ()
        return [token for text in texts for token in self._table.starting_with(text)]

    def _reader_after(self, data: bytes) -> UniqueItems | None:
        """Returns a reader if a value with unique items may begin after these bytes."""
        start = [*self._table.bytewise(data), self._table.probe]
        schemas = []
        for number, schema in enumerate(self._schemas):
            tokens = start + self._table.bytewise(b"%d;" % number)
            if self._matcher.validate_tokens(tokens) == len(tokens):
                schemas.append(schema)
        return UniqueItems(schemas) if schemas else None

    def _checker_after(self, data: bytes) -> Allows:
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(self._table.bytewise(data))
        return lambda text: matcher.validate_tokens(self._table.bytewise(text)) == len(text)


class Grammars:
    """Compiles grammars for one model, on the caller's thread and without the GIL, so that no other request waits."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        self._vocabulary = vocabulary
        self._width = width
        self._lock = threading.Lock()
        self._tokenizers: dict[frozenset[int], tuple[TokenTable, LLTokenizer]] = {}

    def compile(self, conversation: Conversation, prompt: Prompt, schema_param: str) -> Constraint | None:
        """Returns the constraint for the prompt's grammar, or None if the reply is unconstrained."""
        if prompt.grammar is None:
            return None
        table, tokenizer = self._tokenizer(self._vocabulary.special_within(prompt.reply_format.markers))
        grammar, unique_schemas = add_probes(prompt.grammar, table.probe)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        if matcher.is_error():
            _raise_for_bad_schema(tokenizer, conversation, schema_param)
        constraint = Constraint(matcher, table)
        if unique_schemas:
            table.starting_with(b",")  # sorts the table here, and not on the inference thread
            constraint = UniqueItemsConstraint(matcher, table, unique_schemas)
        if prompt.begun and not constraint.error:
            for token in tokenizer.tokenize_str(well_formed(prompt.begun)):
                constraint.accept(token)
            if constraint.error:
                raise RequestError("the assistant's message to continue does not begin a valid reply", "messages")
        constraint.allowed([])  # the first mask builds tables that the others reuse
        if constraint.error:
            raise constraint.error
        return constraint

    def _tokenizer(self, shown: frozenset[int]) -> tuple[TokenTable, LLTokenizer]:
        with self._lock:
            if shown not in self._tokenizers:
                table = TokenTable(self._vocabulary, self._width, shown)
                eos = sorted(token for token in self._vocabulary.eos if token < self._width)
                self._tokenizers[shown] = (table, LLTokenizer(TokenizerWrapper(table), eos_token=eos))
            return self._tokenizers[shown]


def _raise_for_bad_schema(tokenizer: LLTokenizer, conversation: Conversation, schema_param: str) -> None:
    """Compiles the schemas one by one, and raises for the first that fails."""
    for param, subject, schema in _schemas(conversation, schema_param):
        alone = LLMatcher(tokenizer, f"start: {json_rule(schema)}", log_level=0, limits=PARSER_LIMITS)
        if alone.is_error():
            raise SchemaError(reason_of(alone.get_error()), subject=subject, param=param)


def _schemas(conversation: Conversation, schema_param: str) -> Iterator[tuple[str, str, JsonObject]]:
    if conversation.schema is not None:
        yield schema_param, f"the schema in {schema_param}", conversation.schema
    for tool in conversation.must_call or [tool for tool in conversation.tools if tool.strict]:
        yield "tools", f"the schema of the tool {tool.name}", arguments_schema(tool.parameters)
