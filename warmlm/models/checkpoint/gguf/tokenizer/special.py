"""Finds the tokens that are matched whole in a text. Many files give some of them the type of an ordinary token."""

import re

from gguf.constants import TokenType
from tokenizers import AddedToken

from warmlm.json_types import JsonObject

# llama.cpp makes these control tokens whatever their type: they end a turn, or mark the parts of a file of code.
# It does so for "</s>" too, but that is text in Qwen's and Gemma's vocabularies, and elsewhere a key names it.
_ALWAYS_CONTROL = re.compile(
    r"""
      <\|(eot|eot_id|eom_id|im_end|endoftext|end_of_text|return|call|calls|flush)\|> | <｜end▁of▁sentence｜>
    | <end_of_(turn|utterance)> | <eos> | <turn\|> | <\|tool_response> | \[(EOT|EOS|PAD)\] | \[e~\[
    | <\|?fim[-_](prefix|suffix|middle|pad|repo)\|?> | <｜fim▁(begin|hole|end)｜>
    | <\|(code_)?(prefix|suffix|middle)\|> | <\|(repo_name|file_sep)\|> | <reponame> | [▁_]?<(PRE|SUF|MID|EOT|PAD|REPO)>
    """,
    re.VERBOSE,
)
# The converters of llama.cpp and Ollama make these control tokens, so a file that has them as ordinary ones is wrong.
_NEVER_ORDINARY = re.compile(
    r"<[|｜]\w\S*[|｜]>|<start_of_turn>|<(start|end)_function_(declaration|call|response)>|<escape>"
)
_MARKER = re.compile(r"<[^\s<>]{2,}>|<s>|\[/?[A-Z_]{3,}\]")  # such as <think> or [INST]
_WHOLE_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def whole_tokens(tokens: list[str], keys: JsonObject) -> list[AddedToken]:
    """Return the tokens that are never split. A `special` one is also left out of a reply's text."""
    name = str(keys.get("general.name", "")).lower()
    is_phi_3 = "phi-3" in name or "phi3" in name  # its control tokens swallow the whitespace after them
    added = []
    for token, token_type in zip(tokens, _corrected_types(tokens, keys), strict=True):
        if token_type in _WHOLE_TYPES:
            added.append(
                AddedToken(
                    token,
                    lstrip=token == "<mask>" and keys["model"] == "t5",
                    rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
                    normalized=False,
                    special=token_type != TokenType.USER_DEFINED,
                )
            )
    return added


def _corrected_types(tokens: list[str], keys: JsonObject) -> list[int]:
    types: list[int] = [*keys.get("token_type", ()), *[TokenType.NORMAL] * len(tokens)][: len(tokens)]
    with_role = {value for key, value in keys.items() if key.endswith("_token_id")} | {*keys.get("eos_token_ids", ())}
    templates = " ".join(str(value) for key, value in keys.items() if key.startswith("tokenizer.chat_template"))
    in_templates = set(_MARKER.findall(templates))
    for index, token in enumerate(tokens):
        if _ALWAYS_CONTROL.fullmatch(token):
            types[index] = TokenType.CONTROL
        elif types[index] in _WHOLE_TYPES:
            continue
        elif _NEVER_ORDINARY.fullmatch(token) or (index in with_role and _MARKER.fullmatch(token)):
            types[index] = TokenType.CONTROL
        elif token in in_templates:
            types[index] = TokenType.USER_DEFINED
    return types
