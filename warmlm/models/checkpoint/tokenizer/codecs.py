"""Runs a tokenizer: in the `tokenizers` library alone, or through transformers if it has Python code of its own."""

from typing import Any

from tokenizers import Encoding, Tokenizer


class FastCodec:
    def __init__(self, backend: Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend

    def encode(self, text: str, add_special: bool) -> list[int]:
        # This call lets other threads run, and computes no offsets.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special)
        return encoding.ids

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)

    def special_mask(self, text: str) -> list[int]:
        return self.backend.encode(text).special_tokens_mask

    def encode_pair(self, first: str, second: str) -> Encoding:
        return self.backend.encode(first, second)


class TransformersCodec:
    def __init__(self, tokenizer: Any) -> None:
        self._pretrained = tokenizer

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self._pretrained.encode(text, add_special_tokens=add_special, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(self._pretrained.decode(tokens, clean_up_tokenization_spaces=False))

    def special_mask(self, text: str) -> list[int]:
        return list(self._pretrained(text, return_special_tokens_mask=True)["special_tokens_mask"])

    def encode_pair(self, first: str, second: str) -> Encoding:
        encodings: list[Encoding] | None = self._pretrained(first, second).encodings
        if not encodings:
            raise ValueError("a reranker needs a tokenizer.json")
        return encodings[0]
