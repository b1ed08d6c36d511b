"""Isolates an adapter's or a salt's prompts in the prefix cache, by replacing the first token ids of their keys."""

import hashlib

_FIRST_ID = 2**30  # past any vocabulary
_SALTED_TOKENS = 4  # An id has 30 bits, so these make 120 that nobody can guess.


def id_for(text: str) -> int:
    """Return a hash of `text` as an id that no real token has."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return _FIRST_ID + int.from_bytes(digest) % _FIRST_ID


def for_adapter(key: list[int], adapter_digest: str) -> list[int]:
    return [id_for(f"{adapter_digest} {key[0]}"), *key[1:]]


def salted(key: list[int], salt: str) -> list[int]:
    """Return a key that shares no prefix with those of another salt, or of none."""
    if not salt:
        return key
    renamed = [id_for(f"salt {position} {token} {salt}") for position, token in enumerate(key[:_SALTED_TOKENS])]
    return renamed + key[_SALTED_TOKENS:]
