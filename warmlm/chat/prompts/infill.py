"""Lists the tokens with which code models are asked to fill in the middle (FIM), and orders a prompt's parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class InfillFormat:
    """Describes the prompt that one family of models was trained on."""

    order: tuple[str, ...]  # tokens, and the places of $prefix and $suffix
    file_separator: str = ""  # the token before each file's name, if the model has it
    ends: tuple[str, ...] = ()  # tokens that end the middle, besides the model's usual ones

    @property
    def tokens(self) -> list[str]:
        return [part for part in self.order if not part.startswith("$")]


def _prefix_first(prefix: str, suffix: str, middle: str) -> tuple[str, ...]:
    return (prefix, "$prefix", suffix, "$suffix", middle)


# With the suffix first, typing only appends to the prompt. With the prefix first, the suffix is prefilled again for
# each request. A model gives poor completions in an order that it was not trained on, so the order is the model's.
_FORMATS = (
    InfillFormat(  # Qwen
        _prefix_first("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        "<|file_sep|>",
        ends=("<|fim_pad|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    InfillFormat(_prefix_first("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), "<file_sep>", ends=("<fim_pad>",)),
    InfillFormat(_prefix_first("<fim-prefix>", "<fim-suffix>", "<fim-middle>"), ends=("<fim-pad>",)),  # SantaCoder
    InfillFormat(_prefix_first("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")),  # DeepSeek
    InfillFormat(_prefix_first("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>")),  # GLM
    InfillFormat(("▁<PRE>", "▁<SUF>", "$suffix", "▁<MID>", "$prefix"), ends=("▁<EOT>",)),  # Code Llama
    InfillFormat(("<PRE>", "<SUF>", "$suffix", "<MID>", "$prefix"), ends=("<EOT>",)),
    InfillFormat(("[SUFFIX]", "$suffix", "[PREFIX]", "$prefix"), ends=("[MIDDLE]",)),  # Codestral
    InfillFormat(("<[fim-suffix]>", "$suffix", "<[fim-prefix]>", "$prefix", "<[fim-middle]>")),  # Seed-Coder
)


def infill_format(added_tokens: Mapping[str, int]) -> InfillFormat | None:
    """Returns the format whose tokens the vocabulary has."""
    return next((each for each in _FORMATS if all(token in added_tokens for token in each.tokens)), None)


def infill_parts(
    form: InfillFormat, added_tokens: Mapping[str, int], prefix: str, suffix: str, files: Sequence[tuple[str, str]]
) -> list[int | str]:
    """Returns the prompt as tokens and texts. Other files come first, since they change least."""
    separator = added_tokens.get(form.file_separator)
    parts: list[int | str] = []
    if separator is None:
        prefix = "".join(f"{name}\n{text}\n\n".lstrip("\n") for name, text in files) + prefix
    elif files:
        for name, text in files:
            parts += [separator, f"{name}\n{text}"]
        parts += [separator, "\n"]
    texts = {"$prefix": prefix, "$suffix": suffix}
    return parts + [texts[part] if part in texts else added_tokens[part] for part in form.order]
