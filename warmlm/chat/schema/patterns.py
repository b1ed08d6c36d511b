"""Translates the regular expressions of JavaScript and Python into llguidance's, which have no lookarounds."""

import re
from collections.abc import Collection, Iterator

from warmlm.chat.schema.limits import MAX_PATTERN_LENGTH, SchemaError

_ESCAPE = r"\\(?:[pPux]\{[^{}]{0,40}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[\^?(?:\\.|\[:\w+:\]|[^\]\\])*+\]?|\(\?(?:<?[=!]|P?<\w+>|[a-z-]*[:)])|\{{\d+(?:,\d*)?\}}|.", re.DOTALL
)
_CLASS_MEMBER = re.compile(rf"{_ESCAPE}|\[:\w+:\]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_ANY = r"(?s:.)"
_DOT = r"[^\n\r\x{2028}\x{2029}]"  # JavaScript's, which is the narrower
_REPLACEMENTS = {
    ".": _DOT,
    "[^]": _ANY,
    "{": r"\{",
    r"\A": "^",
    r"\Z": "$",
    r"\z": "$",
    r"\<": "<",
    r"\>": ">",
    r"\0": r"\x00",
}
# Python's re and pydantic's engine both take these for \w. Each takes a few more, which \W must leave out.
_UNICODE_WORDS = {r"\w": r"[\p{L}\p{Nd}_]", r"\W": r"[^\p{Alphabetic}\p{N}\p{M}\p{Pc}]"}
_ASCII_WORDS = {r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}


def translate(pattern: str, *, ascii_words: bool) -> tuple[str, ...]:
    """Returns patterns that a string matches, all of them, only if it matches `pattern`."""
    tokens = _tokens(pattern, ascii_words)
    conditions: list[str] = []
    while tokens[:1] == ["^"] and tokens[1:2] in (["(?="], ["(?!"]) and len(_options(tokens)) == 1:
        end = _group_end(tokens, 1)
        ahead = ["^", *tokens[2:end]] if tokens[2:3] != ["^"] else tokens[2:end]
        condition = "^(?:" + "".join(ahead[1:]) + ")" if tokens[1] == "(?=" else _complement(ahead)
        if condition is None:
            break
        conditions.append(condition)
        tokens = ["^", *tokens[end + 1 :]]
    translated = ("".join(tokens), *conditions)
    if any(token in _LOOKAROUNDS for each in translated for token in _TOKEN.findall(each)):
        raise SchemaError(f"pattern {pattern!r:.200} has a lookaround; only simple lookaheads at its start work")
    return translated


def complement(pattern: str, *, ascii_words: bool) -> str | None:
    """Returns a pattern for the strings that don't match `pattern`, or None unless that is a simple one."""
    return _complement(_tokens(pattern, ascii_words))


def none_of(words: Collection[str]) -> str:
    """Returns a pattern for every string but these."""
    if sum(len(word) ** 2 for word in words) > 10 * MAX_PATTERN_LENGTH:
        raise SchemaError("it excludes too many strings, or too long ones")
    following: dict[str, set[str]] = {}
    for word in words:
        for length in range(len(word) + 1):
            following.setdefault(word[:length], set()).update(word[length : length + 1])
    options = []
    for prefix, characters in following.items():
        other = f"[^{literal(''.join(sorted(characters)))}]" if characters else _ANY
        options.append(f"{literal(prefix)}(?:{other}{_ANY}*)" + ("" if prefix in words else "?"))
    return f"^(?:{'|'.join(options)})$"


def literal(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def whole_match(pattern: str) -> str:
    """Turns a translated pattern, which may match any part of a string, into one for the whole string."""
    options = []
    for tokens in _options(_TOKEN.findall(pattern)):
        inner = [token for token in tokens if not token.startswith(("(", ")"))]
        before = "" if inner[:1] == ["^"] else f"{_ANY}*"
        after = "" if inner[-1:] == ["$"] else f"{_ANY}*"
        options.append(before + "".join(token for token in tokens if token not in ("^", "$")) + after)
    return "|".join(options)


def _tokens(pattern: str, ascii_words: bool) -> list[str]:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise SchemaError(f"a pattern is too long (the limit is {MAX_PATTERN_LENGTH} characters)")
    replacements = _REPLACEMENTS | (_ASCII_WORDS if ascii_words else _UNICODE_WORDS)
    if pattern.startswith("(?s"):
        del replacements["."]
    tokens = []
    for token in _TOKEN.findall(pattern):
        if token in replacements:
            tokens.append(replacements[token])
        elif token.startswith("[") and token.endswith("]"):
            tokens.append("".join(_class_members(token, replacements)))
        elif token.startswith("(?") and token.endswith(">"):
            tokens.append("(?:")
        else:
            tokens.append(token)
    return tokens


def _class_members(token: str, replacements: dict[str, str]) -> Iterator[str]:
    """Escapes what is plain text in a JavaScript class and an operator in llguidance's."""
    opening = "[^" if token.startswith("[^") else "["
    members = _CLASS_MEMBER.findall(token[len(opening) : -1])
    is_set = [member[:2].lower() in (r"\w", r"\d", r"\s", r"\p") for member in members]
    yield opening
    free_from = 0  # a member that ends a range can't begin the next
    for index, member in enumerate(members):
        if member == "-" and free_from < index < len(members) - 1 and not (is_set[index - 1] or is_set[index + 1]):
            free_from = index + 2
            yield member
        elif member in ("[", "&", "~", "-", "^"):
            yield "\\" + member
        else:
            yield replacements.get(member, member) if member.startswith("\\") else member
    yield "]"


def _depths(tokens: list[str]) -> Iterator[int]:
    """Gives the number of groups that are open after each token."""
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token.startswith(("(", ")")) and token.endswith(")"))
        yield depth


def _group_end(tokens: list[str], start: int) -> int:
    for offset, depth in enumerate(_depths(tokens[start:])):
        if depth == 0:
            return start + offset
    raise SchemaError("a pattern has a group that is not closed")


def _options(tokens: list[str]) -> list[list[str]]:
    options: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and depth == 0:
            options.append([])
        else:
            options[-1].append(token)
    return options


def _complement(tokens: list[str]) -> str | None:
    if tokens[:3] == ["^", _DOT, "*"]:
        tokens = tokens[3:]
    match tokens:
        case [one] if _is_character(one):
            return f"^[^{one}]*$"
        case [one, again] if one == again and _is_character(one):
            return f"^(?:{one}?[^{one}])*{one}?$"
        case ["^", one, "*", "$"] if _is_character(one):
            return f"[^{one}]"
        case ["^", *start] if 0 < len(start) <= 50 and all(map(_is_character, start)):
            options = ["".join(start[:length]) + f"(?:[^{one}]{_ANY}*)?" for length, one in enumerate(start)]
            return f"^(?:{'|'.join(options)})$"
    return None


def _is_character(token: str) -> bool:
    """Says whether the token matches exactly one character, and means the same inside a class."""
    if token.startswith("\\"):
        return token not in (r"\b", r"\B") and not token[1:].isdigit()
    return token.isalnum() or token in " _/:@#" or (token.startswith("[") and len(token) > 1)
