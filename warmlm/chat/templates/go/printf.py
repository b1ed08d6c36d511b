"""Implements the part of Go's `printf` that prompts need: %v, %s, %d, %t and %q, with a width."""

import re
from collections.abc import Iterator

from warmlm.chat.templates.go.values import Value, to_text, type_name
from warmlm.chat.templates.limits import check_length, join_within_limit

_DIRECTIVE = re.compile(r"%(?:(?P<flag>-|0(?=\d+d))?(?P<width>\*|[1-9][0-9]{0,5})?(?P<verb>[vsdtq])|(?P<percent>%))?")
_VERBS_BY_TYPE = {int: "vd", bool: "vt", float: "v", type(None): "v"}
_QUOTED = dict(zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True))


def check_format(form: str) -> None:
    for directive in _DIRECTIVE.finditer(form):
        if directive[0] == "%":
            raise ValueError(f"the directive at {form[directive.start() :][:8]!r} is not supported")


def printf(form: Value, *values: Value) -> str:
    """Raises ValueError where Go would write a complaint such as `%!d(string=a)` into the prompt."""
    if not isinstance(form, str):
        raise ValueError(f"the format is {type_name(form)}")
    check_format(form)
    return join_within_limit(_pieces(form, list(reversed(values))))


def _pieces(form: str, stack: list[Value]) -> Iterator[str]:
    position = 0
    for directive in _DIRECTIVE.finditer(form):
        yield form[position : directive.start()]
        yield directive["percent"] or _filled(directive, stack)
        position = directive.end()
    if stack:
        raise ValueError("there are more values than the format takes")
    yield form[position:]


def _filled(directive: re.Match[str], stack: list[Value]) -> str:
    width = _take(stack, "d") if directive["width"] == "*" else int(directive["width"] or 0)
    check_length(abs(width))
    text = to_text(_take(stack, directive["verb"]))
    if directive["verb"] == "q":
        text = '"' + "".join(map(_quoted, text)) + '"'
    if directive["flag"] == "0":
        return text.zfill(width)
    return text.ljust(abs(width)) if directive["flag"] or width < 0 else text.rjust(width)


def _take(stack: list[Value], verb: str) -> Value:
    if not stack:
        raise ValueError("there are fewer values than the format takes")
    value = stack.pop()
    verbs = _VERBS_BY_TYPE.get(type(value), "vsq")
    if verb not in verbs:
        raise ValueError(f"%{verb} can't format {type_name(value)}")
    return value


def _quoted(character: str) -> str:
    code = ord(character)
    if character in _QUOTED:
        return "\\" + _QUOTED[character]
    if character.isprintable():
        return character
    if code < 0x80:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
