"""Builds each kind of tokenizer from a vocabulary and the file's `tokenizer.ggml` keys."""

import numpy as np
from gguf.constants import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from warmlm.json_types import JsonObject
from warmlm.models.checkpoint.gguf.tokenizer.splitting import splitting_named

_SPACE = "▁"
_LONGEST_PIECE = 256  # characters; a longer token is never the result of a merge


def byte_level(tokens: list[str], keys: JsonObject) -> Tokenizer:
    splitting = splitting_named(keys.get("pre"))
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, _stated_merges(keys, ids), ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece(tokens: list[str], keys: JsonObject) -> Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    is_gemma_4 = keys["model"] == "gemma4"
    merges = _stated_merges(keys, ids) if is_gemma_4 else _implied_merges(ids, keys.get("scores") or [0] * len(ids))
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    normalizing = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", not is_gemma_4):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), *normalizing])
        tokenizer.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", left=1)])
    else:
        tokenizer.normalizer = normalizers.Sequence([*normalizing])
        tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def word_pieces(keys: JsonObject) -> list[str]:
    """Return BERT's tokens in WordPiece's form. GGUF marks a word's first piece, and WordPiece marks the others."""
    pieces = []
    for token, token_type in zip(keys["tokens"], keys["token_type"], strict=True):
        if token.startswith(_SPACE) and token != _SPACE:
            pieces.append(token[1:])
        else:
            is_marker = token_type != TokenType.NORMAL or (token.startswith("[") and token.endswith("]"))
            pieces.append(token if is_marker else f"##{token}")
    return pieces


def word_piece(tokens: list[str], keys: JsonObject) -> Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=tokens[keys.get("unknown_token_id", 100)]))
    # Older files don't say whether the model is cased, but only a cased vocabulary has capitals.
    lowercase = keys.get("normalizer.lowercase", "A" not in ids)
    strips_accents = keys.get("normalizer.strip_accents", lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram(tokens: list[str], keys: JsonObject) -> Tokenizer:
    """SentencePiece's unigram model, which XLM-RoBERTa has."""
    scored = list(zip(tokens, map(float, keys["scores"]), strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, keys.get("unknown_token_id", 2)))
    normalizing: list[normalizers.Normalizer] = [normalizers.NFC()] if keys.get("normalizer.nfc") else []
    table = bytes(value & 0xFF for value in keys.get("precompiled_charsmap", ()))
    if table:
        if not _is_sound(table):
            raise ValueError("its tokenizer's character map is damaged; download it again")
        normalizing.append(normalizers.Precompiled(table))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    if keys.get("remove_extra_whitespaces", True):
        words = pre_tokenizers.Split(" ", "removed")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace()])
    else:
        scheme = "always" if keys.get("add_space_prefix", True) else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _is_sound(table: bytes) -> bool:
    """Return whether SentencePiece's table of replacements points only inside itself. If not, `tokenizers` panics.

    The table is a length, a double-array trie of that many bytes in blocks of 1,024, and the replacements in UTF-8.
    """
    trie_bytes = int.from_bytes(table[:4], "little")
    text = table[4 + trie_bytes :]
    if not trie_bytes or trie_bytes % 1024 or not text or text.decode(errors="replace").encode() != text:
        return False
    units = np.frombuffer(table, "<u4", trie_bytes // 4, offset=4).astype(np.int64)
    is_node = units < 2**31  # the other units hold where a replacement starts
    offsets = units >> 10 << ((units & 512) >> 6)
    children = np.arange(len(units)) ^ offsets
    if not is_node[0] or (children[is_node] >= len(units)).any():
        return False
    starts = units[children[is_node & (units & 256 > 0)]] % 2**31
    starts_a_character = np.frombuffer(text, np.uint8) >> 6 != 2
    return bool((starts < len(text)).all() and starts_a_character[starts].all())


def _stated_merges(keys: JsonObject, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.get("merges", ()):
        space = merge.index(" ", 1)
        left, right = merge[:space], merge[space + 1 :]
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _implied_merges(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the best score."""
    merges = []
    for piece in sorted(ids, key=lambda piece: -scores[ids[piece]]):
        cuts = range(len(piece) - 1, 0, -1) if len(piece) <= _LONGEST_PIECE else ()
        merges += [(piece[:cut], piece[cut:]) for cut in cuts if piece[:cut] in ids and piece[cut:] in ids]
    return merges
