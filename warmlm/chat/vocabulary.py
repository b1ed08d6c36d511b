"""Turns text into tokens, and tokens into bytes."""

import re
import threading
from collections.abc import Iterable

from warmlm import machine
from warmlm.chat.tokenizer import PretrainedTokenizer
from warmlm.errors import ContextOverflow, RequestError

_SURROGATE = re.compile("[\ud800-\udfff]")
_REPLACEMENT = "\ufffd"
_CHARACTERS_PER_TOKEN = 8  # more than most text has
_SAMPLE_MARGIN = 256  # A text is refused unread if a sample of it is this many tokens over the limit.
# Tokenising takes up to 400 bytes of memory per byte of text, so long texts go one at a time, and have a limit.
_LONG_TEXT_BYTES = 2**16
_MEMORY_LIMIT_PER_BYTE = 3072
_long_text = threading.Lock()


def well_formed(text: str) -> str:
    """Replaces half of a surrogate pair, which has no UTF-8. JavaScript clients send one when they cut an emoji."""
    return _SURROGATE.sub(_REPLACEMENT, text)


class Vocabulary:
    """A model's tokenizer, with its end tokens and the limits on what is tokenised."""

    def __init__(self, tokenizer: PretrainedTokenizer, eos: Iterable[int]) -> None:
        self.tokenizer = tokenizer
        self.memory_limit: int | None = None
        self.eos = frozenset(eos)
        self.added = tokenizer.added
        self.special = frozenset(tokenizer.special) | self.eos
        self._bytes = tokenizer.token_bytes.joined
        self._starts = tokenizer.token_bytes.starts
        self._count = len(tokenizer.token_bytes)
        self._newline = self.encode("\n")
        # SentencePiece adds a space before a text's first word, and its decoder removes it.
        self.adds_space = b"".join(map(self.bytes_of, self.encode("a"))) == b" a"

    def __len__(self) -> int:
        return self._count

    def bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes. There are none for the padding that some models have past their last token."""
        return self._bytes[self._starts[token] : self._starts[token + 1]] if 0 <= token < self._count else b""

    def text_bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes, or none for a control token."""
        return b"" if token in self.special else self.bytes_of(token)

    def special_within(self, texts: Iterable[str]) -> frozenset[int]:
        """Returns the control tokens that the texts hold."""
        joined = "\0".join(texts)
        return frozenset(token for text, token in self.added.items() if token in self.special and text in joined)

    def label_of(self, token: int) -> str:
        """Returns a token as logprobs show it. Part of a character shows as the escapes of its bytes."""
        return self.bytes_of(token).decode(errors="backslashreplace")

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.codec.decode(tokens)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        text = well_formed(text)
        size = len(text.encode())
        if size < _LONG_TEXT_BYTES:
            return self.tokenizer.codec.encode(text, add_special)
        most = self.memory_limit // _MEMORY_LIMIT_PER_BYTE if self.memory_limit else size
        if size > most:
            message = f"the text has {size} bytes, and the server's --memory-limit can tokenise {most} at once"
            raise RequestError(message, code="context_length_exceeded")
        with _long_text:
            tokens = self.tokenizer.codec.encode(text, add_special)
            machine.return_freed_memory()
        return tokens

    def encode_document(self, text: str) -> list[int]:
        """Encodes a text with the start token that the model expects, unless the text has its own."""
        start = self.tokenizer.bos_token
        return self.encode(text, add_special=not (start and text.startswith(start)))

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes a text without the space that SentencePiece puts before its start."""
        tokens = self.encode("\n" + text)
        skipped = len(self._newline)
        return tokens[skipped:] if tokens[:skipped] == self._newline else self.encode(text)

    def refuse_if_far_over(self, text: str, maximum: int, param: str, why: str = "") -> None:
        """Raises `ContextOverflow` if the start of a text is already too long. Tokenising megabytes takes seconds."""
        enough = maximum + _SAMPLE_MARGIN
        size = enough * _CHARACTERS_PER_TOKEN
        while 2 * size < len(text):
            count = len(self.encode(text[:size]))
            if count > enough:
                estimate = count * len(text) // size
                raise ContextOverflow(estimate, maximum, param, why=f"estimated, {why}" if why else "estimated")
            size *= 2
