"""A tokenizer, seen as text to tokens and tokens to bytes."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from warmlm import machine
from warmlm.errors import ContextOverflow, RequestError

_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_CHARACTERS_A_TOKEN = 8  # more than most text has
# Tokenising takes up to 400 bytes for each of the text's, so long texts go one at a time, and have a limit.
_LONG_BYTES, _LIMIT_A_BYTE = 2**16, 3072
_long_text = threading.Lock()


def well_formed(text: str) -> str:
    """JavaScript clients that cut a string in mid-emoji send half of a surrogate pair, which has no UTF-8."""
    return _SURROGATE.sub("\ufffd", text)


class Vocabulary:
    def __init__(self, tokenizer: Any, eos: Iterable[int]) -> None:
        """`tokenizer` is one of transformers'."""
        self.tokenizer = tokenizer
        self.memory_limit: int | None = None
        self.eos = frozenset(eos)
        added = tokenizer.added_tokens_decoder
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special = frozenset(index for index, token in added.items() if token.special) | self.eos
        ids = tokenizer.get_vocab()
        spell = _speller(tokenizer, ids)
        self._bytes = [b""] * (max(ids.values()) + 1)
        for piece, index in ids.items():
            self._bytes[index] = piece.encode() if index in added else spell(piece)
        self._newline = self.encode("\n")

    def __len__(self) -> int:
        return len(self._bytes)

    def bytes_of(self, token: int) -> bytes:
        """Empty for the padding that some models have past their last token."""
        return self._bytes[token] if 0 <= token < len(self._bytes) else b""

    def text_bytes_of(self, token: int) -> bytes:
        return b"" if token in self.special else self.bytes_of(token)

    def special_within(self, texts: Iterable[str]) -> frozenset[int]:
        joined = "\0".join(texts)
        return frozenset(token for text, token in self.added.items() if token in self.special and text in joined)

    def label_of(self, token: int) -> str:
        """For logprobs. Part of a character shows as its bytes' escapes."""
        return self.bytes_of(token).decode(errors="backslashreplace")

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        encode = partial(
            self.tokenizer.encode, text := well_formed(text), add_special_tokens=add_special, verbose=False
        )
        if (size := len(text.encode())) < _LONG_BYTES:
            return list(encode())
        if self.memory_limit and size > (most := self.memory_limit // _LIMIT_A_BYTE):
            message = f"the text has {size} bytes, and the server's --memory-limit can tokenise {most} at once"
            raise RequestError(message, code="context_length_exceeded")
        with _long_text:
            tokens = list(encode())
            machine.return_freed_memory()
        return tokens

    def encode_document(self, text: str) -> list[int]:
        """With the start token that the model expects, unless the text has its own."""
        start = self.tokenizer.bos_token
        return self.encode(text, add_special=not (start and text.startswith(start)))

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before the start of a text."""
        tokens, skip = self.encode("\n" + text), len(self._newline)
        return tokens[skip:] if tokens[:skip] == self._newline else self.encode(text)

    def refuse_if_far_over(self, text: str, maximum: int, param: str, why: str = "") -> None:
        """Tokenising megabytes takes seconds, so a sample decides when it can."""
        size = (maximum + 256) * _CHARACTERS_A_TOKEN
        while 2 * size < len(text):
            if (count := len(self.encode(text[:size]))) > maximum + 256:
                raise ContextOverflow(
                    count * len(text) // size, maximum, param, why=", ".join(filter(None, ("estimated", why)))
                )
            size *= 2


def _speller(tokenizer: Any, ids: dict[str, int]) -> Callable[[str], bytes]:
    """How the vocabulary's pieces stand for bytes. Decoding one token alone would lose spaces and part characters."""
    if "Ġ" in ids and tokenizer.convert_tokens_to_string(["a", "Ġ", "a"]) == "a a":
        printable = [byte for byte in range(33, 256) if not (127 <= byte <= 160 or byte == 173)]
        shifted = {256 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(printable)))}

        def byte_level(piece: str) -> bytes:
            with suppress(UnicodeEncodeError):
                return piece.translate(shifted).encode("latin-1")
            return piece.encode()

        return byte_level

    def sentence_piece(piece: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    def by_decoding(piece: str) -> bytes:
        return str(tokenizer.convert_tokens_to_string(["a", piece]))[1:].encode()

    return sentence_piece if "▁" in ids or "<0x0A>" in ids else by_decoding
