"""Defines the rules that the table of fields is written in, and refuses the fields that a table says to refuse.

A path names a field from the top of the request, through objects and lists alike: `tools.function.strict`. The path
`tools=web_search` names the members of `tools` that have that `type`, leaving out any date at the end of the type.
The path `*.name` names a field wherever it stands.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from warmlm.api.parse.fields import shown
from warmlm.errors import RequestError
from warmlm.json_types import Json, JsonObject

_DATE = re.compile(r"_\d{4}_?\d\d_?\d\d\Z")


@dataclass(frozen=True)
class Rule:
    verdict: Literal["honoured", "refused", "harmless"]
    reason: str = ""  # why it is refused, or why it can't change the answer
    neutral: tuple[Json, ...] = ()  # the values of a refused field that change nothing, and so are taken
    whole: bool = True  # The rule covers what is inside the field too.


Rules = Mapping[str, Rule]


def honoured(paths: str) -> Rules:
    """Mark fields as honoured. The fields inside them need rules of their own."""
    return dict.fromkeys(paths.split(), Rule("honoured", whole=False))


def honoured_whole(paths: str) -> Rules:
    """Mark fields as honoured, with all that is inside them."""
    return dict.fromkeys(paths.split(), Rule("honoured"))


def harmless(paths: str, reason: str) -> Rules:
    """Mark fields as taken and not acted on, for a reason."""
    return dict.fromkeys(paths.split(), Rule("harmless", reason))


def refused(paths: str, reason: str, *neutral: Json) -> Rules:
    """Mark fields as refused, unless they have a neutral value. `reason` completes a sentence about the field."""
    return dict.fromkeys(paths.split(), Rule("refused", reason, neutral))


def merged(*groups: Rules) -> Rules:
    """Join groups of rules. A later rule for a path replaces an earlier one."""
    return {path: rule for group in groups for path, rule in group.items()}


def under(parent: str, *groups: Rules) -> Rules:
    """Join groups of rules whose paths start from the field `parent`."""
    return {parent + ("" if path[0] == "=" else ".") + path: rule for path, rule in merged(*groups).items()}


def undated(kind: str) -> str:
    """Return a type without the date of its version: `bash` for `bash_20250124`."""
    return _DATE.sub("", kind)


def enforce(rules: Rules, body: JsonObject) -> None:
    """Raise `RequestError` for the first field of a request that the rules refuse."""
    for path, rule in rules.items():
        if rule.verdict != "refused":
            continue
        names, _, kind = path.partition("=")
        for param, value in _find(body, names.split("."), ""):
            if kind:
                _refuse_type(value, param, kind, rule)
            elif value not in rule.neutral:
                raise RequestError(f"{param} {rule.reason}", param)


def _refuse_type(value: Json, param: str, kind: str, rule: Rule) -> None:
    for member_param, member in _members(value, param):
        stated = member.get("type")
        if isinstance(stated, str) and undated(stated) == kind:
            raise RequestError(f"{member_param}.type {shown(stated)} {rule.reason}", f"{member_param}.type")


def _find(holder: JsonObject, names: list[str], holder_param: str) -> Iterator[tuple[str, Json]]:
    """Yield each value at a path that is not null, with its name for an error."""
    value = holder.get(names[0])
    if value is None:
        return
    param = f"{holder_param}.{names[0]}" if holder_param else names[0]
    if len(names) == 1:
        yield param, value
        return
    for member_param, member in _members(value, param):
        yield from _find(member, names[1:], member_param)


def _members(value: Json, param: str) -> Iterator[tuple[str, JsonObject]]:
    """Yield the objects in a list, or a lone object. Other values are left for the dialect's reader to judge."""
    if isinstance(value, dict):
        yield param, value
    elif isinstance(value, list):
        for index, member in enumerate(value):
            if isinstance(member, dict):
                yield f"{param}[{index}]", member
