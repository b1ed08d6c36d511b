"""Rebuilds the tokenizer that a GGUF file describes, as files that transformers reads. It splits as llama.cpp does."""

import json
from dataclasses import dataclass
from pathlib import Path

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from warmlm.models.files import Json

_SPACE = "▁"
_LONGEST_PIECE = 256  # characters; a longer token is never the result of a merge

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class _Splitting:
    """How a byte-level vocabulary cuts text into words before it merges."""

    names: tuple[str, ...]  # as `tokenizer.ggml.pre` has them
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # whether a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_SPLITTINGS = (
    _Splitting(("default",), (r"[\p{P}\$\+<=>\^~\|]+", _GPT_2, r"\p{N}+", "[0-9][0-9][0-9]")),
    _Splitting(("gpt-2", "phi-2", "mpt", "olmo"), (_GPT_2,)),
    _Splitting(("smollm", "starcoder", "refact", "command-r", "exaone"), (r"\p{N}", _GPT_2)),
    _Splitting(
        ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2"),
        (_by_letters(r"\p{N}{1,3}"),),
        whole_words=True,
        adds_bos=True,
    ),
    _Splitting(("glm4",), (_by_letters(r"\p{N}{1,3}"),), whole_words=True),
    _Splitting(("dbrx", "smaug-bpe", "chatglm-bpe"), (_by_letters(r"\p{N}{1,3}"),)),
    _Splitting(("qwen2", "deepseek-r1-qwen"), (_by_letters(r"\p{N}"),)),
    _Splitting(("qwen35",), (_by_letters(r"\p{N}", r"\p{L}\p{M}"),)),
    _Splitting(("tekken", "pixtral"), (_by_case(r"\p{N}"),), whole_words=True, adds_bos=True),
    _Splitting(("gpt-4o", "llama4"), (_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),)),
    _Splitting(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}")),
    _Splitting(
        ("deepseek-v3",),
        (
            r"\p{N}{1,3}",
            "[一-龥぀-ゟ゠-ヿ]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ),
    ),
)


def write_tokenizer(metadata: Json, folder: Path) -> None:
    """Write tokenizer.json and tokenizer_config.json. Raise `ValueError` for a kind of tokenizer that we lack."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind = keys.get("model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer is of the kind {str(kind)[:50]!r}, which warmlm does not read")
    tokens = _distinct(keys["tokens"])
    if kind == "gpt2":
        splitting = _splitting_named(keys.get("pre", "default"))
        tokenizer = _byte_level(tokens, keys, splitting)
        adds_bos = keys.get("add_bos_token", splitting.adds_bos)
    else:
        tokenizer = _sentence_piece(tokens, keys)
        adds_bos = keys.get("add_bos_token", True) or kind == "gemma4"
    _add_whole_tokens(tokenizer, tokens, keys)

    ids = {"bos": 1, "eos": 2} if kind == "llama" else {}
    ids |= {role: keys[f"{role}_token_id"] for role in ("bos", "eos") if f"{role}_token_id" in keys}
    before = ["bos"] if adds_bos and "bos" in ids else []
    after = ["eos"] if keys.get("add_eos_token") and "eos" in ids else []
    frame = [{"id": role, "ids": [index], "tokens": [tokens[index]]} for role, index in ids.items()]
    tokenizer.post_processor = processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=frame)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    config: Json = {f"{role}_token": tokens[index] for role, index in ids.items()}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _templates(metadata)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _distinct(tokens: list[str]) -> list[str]:
    """Rename the earlier ones of tokens that are spelled alike, since a vocabulary has one id for each spelling."""
    last = {token: index for index, token in enumerate(tokens)}
    return [token if token and last[token] == index else f"[UNUSED{index}]" for index, token in enumerate(tokens)]


def _splitting_named(name: str) -> _Splitting:
    for splitting in _SPLITTINGS:
        if name in splitting.names:
            return splitting
    raise ValueError(f"its pre-tokenizer is {str(name)[:50]!r}, which warmlm does not know")


def _byte_level(tokens: list[str], keys: Json, splitting: _Splitting) -> Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, _stated_merges(keys, ids), ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(tokens: list[str], keys: Json) -> Tokenizer:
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


def _stated_merges(keys: Json, ids: dict[str, int]) -> list[tuple[str, str]]:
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


def _add_whole_tokens(tokenizer: Tokenizer, tokens: list[str], keys: Json) -> None:
    """Add the tokens that are matched in the text as they stand, before anything is split."""
    name = str(keys.get("general.name", "")).lower()
    is_phi_3 = "phi-3" in name or "phi3" in name  # its control tokens swallow the whitespace after them
    added = []
    for token, token_type in zip(tokens, keys.get("token_type", ()), strict=False):
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            strips = is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(
                AddedToken(token, rstrip=strips, normalized=False, special=token_type != TokenType.USER_DEFINED)
            )
    tokenizer.add_tokens(added)


def _templates(metadata: Json) -> str | list[Json] | None:
    default = metadata.get("tokenizer.chat_template")
    for_tools = metadata.get("tokenizer.chat_template.tool_use")
    if default and for_tools:
        return [{"name": "default", "template": default}, {"name": "tool_use", "template": for_tools}]
    return default or None
