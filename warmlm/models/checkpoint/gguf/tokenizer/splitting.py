"""The pre-tokenizers of byte-level vocabularies, which a GGUF file only names."""

from dataclasses import dataclass

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (
    "[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u10c7-\u10ff\u2d00-\u2d2d\U0001d400-\U0001d7ff]]"  # but Georgian and mathematical ones
)
_ASIAN = "[一-龥ࠀ-一가-퟿]+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    """How a byte-level vocabulary cuts text into words before it merges."""

    names: tuple[str, ...]  # as `tokenizer.ggml.pre` has them
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # whether a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_SPLITTINGS = (
    Splitting(("default",), (r"[\p{P}\$\+<=>\^~\|]+", _GPT_2, r"\p{N}+", "[0-9][0-9][0-9]")),
    Splitting(("falcon",), (r"[\p{P}\$\+<=>\^~\|`]+", _GPT_2, "[0-9][0-9][0-9]")),
    Splitting(
        (
            "gpt-2",
            "phi-2",
            "mpt",
            "olmo",
            "roberta-bpe",
            "granite-docling",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "trillion",
        ),
        (_GPT_2,),
    ),
    Splitting(("smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"), (r"\p{N}", _GPT_2)),
    Splitting(
        ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "midm-2.0"),
        (_by_letters(r"\p{N}{1,3}"),),
        whole_words=True,
        adds_bos=True,
    ),
    Splitting(("glm4", "glm5"), (_by_letters(r"\p{N}{1,3}"),), whole_words=True),
    Splitting(("dbrx", "smaug-bpe", "chatglm-bpe"), (_by_letters(r"\p{N}{1,3}"),)),
    Splitting(("qwen2", "deepseek-r1-qwen", "megrez", "kormo", "f2llmv2"), (_by_letters(r"\p{N}"),)),
    Splitting(("qwen35",), (_by_letters(r"\p{N}", r"\p{L}\p{M}"),)),
    Splitting(("tekken", "pixtral"), (_by_case(r"\p{N}"),), whole_words=True, adds_bos=True),
    Splitting(("gpt-4o", "llama4", "kanana2"), (_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),)),
    Splitting(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    Splitting(
        ("deepseek-llm",),
        (r"[\r\n]", rf"\s?{_CASED}+", "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+\z", _ASIAN, r"\p{N}+"),
    ),
    Splitting(
        ("deepseek-v3",),
        (
            r"\p{N}{1,3}",
            "[一-龥぀-ゟ゠-ヿ]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ),
    ),
)


def splitting_named(name: str | None) -> Splitting:
    for splitting in _SPLITTINGS:
        if (name or "default") in splitting.names:
            return splitting
    raise ValueError(f"its pre-tokenizer is {str(name)[:50]!r}, which warmlm does not know")
