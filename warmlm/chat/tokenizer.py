"""What warmlm needs of a tokenizer, in a form that does not depend on transformers."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Protocol, Self

from warmlm.json_types import JsonObject

if TYPE_CHECKING:
    from tokenizers import Encoding


class Codec(Protocol):
    """The part of a tokenizer that runs. Any thread may call it."""

    def encode(self, text: str, add_special: bool) -> list[int]: ...

    def decode(self, tokens: list[int]) -> str: ...

    def special_mask(self, text: str) -> list[int]:
        """Return a number for each token of the encoded text: 1 if the tokenizer added it, as it does [SEP]."""

    def encode_pair(self, first: str, second: str) -> "Encoding": ...


@dataclass(frozen=True)
class TokenBytes:
    """The bytes of every token, end to end. A list of them would take five times the memory."""

    joined: bytes
    starts: "array[int]"  # of each token, and then the end of the last

    @classmethod
    def of(cls, tokens: Iterable[bytes]) -> Self:
        listed = list(tokens)
        return cls(b"".join(listed), array("I", accumulate(map(len, listed), initial=0)))

    def __len__(self) -> int:
        return len(self.starts) - 1


@dataclass(frozen=True, kw_only=True)
class PretrainedTokenizer:
    """The fields that transformers has too mean what they do there."""

    codec: Codec
    token_bytes: TokenBytes
    python_template: Callable[..., str] | None = None  # renders chats, for a model that has no Jinja template

    # The rest are JSON values.
    added: dict[str, int]  # the id of each token that is matched whole
    special: list[int]  # those of the added tokens that are control tokens

    eos_token_ids: list[int]
    bos_token: str | None = None
    bos_token_id: int | None = None
    cls_token_id: int | None = None
    sep_token_id: int | None = None
    mask_token_id: int | None = None
    model_max_length: int = int(1e30)  # which is transformers' value for no limit
    special_tokens_map: JsonObject
    chat_template: str | dict[str, str] | None = None
