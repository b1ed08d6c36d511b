"""Writes the grammar of tool calls in a format's own syntax, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from warmlm.chat.formats.description import (
    CallFormat,
    KeywordArguments,
    ObjectArguments,
    TaggedArguments,
    fill,
    lead_of,
    pieces,
)
from warmlm.chat.formats.plain_schema import NotPlain, PlainSchemas, listed_properties
from warmlm.chat.formats.values import JSON_TYPES, Expected
from warmlm.chat.formats.writing import type_label
from warmlm.chat.messages import Tool
from warmlm.chat.prompts.key_order import in_usual_order
from warmlm.chat.schema import SchemaError, arguments_schema, blaming, fits, json_rule, property_schema, text_terminal
from warmlm.chat.schema.document import Document
from warmlm.json_types import Json, JsonObject

ANY_TEXT = "/(?s:.*)/"
_FILLERS = {"$id": "/[A-Za-z0-9_]{1,24}/", "$index": "/[0-9]{1,4}/"}


def literal(text: str) -> str:
    """Returns the expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False) if text else ""


class Rules:
    """Collects the rules of one grammar, and gives equal ones the same name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, *options: str) -> str:
        return self._named("r", " | ".join(each.strip() or '""' for each in options))

    def terminal(self, expression: str) -> str:
        return self._named("T", expression)

    def up_to(self, marker: str) -> str:
        """Returns a rule for any text up to the first `marker`, and that marker."""
        return self._named("lazy", f"{ANY_TEXT} {literal(marker)}")

    def grammar(self, start: str) -> str:
        lines = [f"{name}{'[lazy]' if kind == 'lazy' else ''}: {body}" for (kind, body), name in self._names.items()]
        return "\n".join([f"start: {start}", *lines])

    def _named(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}{len(self._names)}")


def call_rule(rules: Rules, form: CallFormat, tool: Tool, *, exact: bool) -> str:
    """Returns the rule for one call. Unless it is `exact`, the arguments need not fit the tool's schema."""
    head, _, tail = fill(form.call, name=tool.name).partition("$arguments")
    opening = " ".join(_FILLERS.get(piece) or literal(piece) for piece in pieces(head))
    if not exact:
        return rules.rule(f"{opening} {_any_arguments(rules, form, tail)}")
    # A grammar fixes the order of the arguments. A model may follow the one that it was shown, or the author's.
    schemas = [arguments_schema(each) for each in (tool.parameters, in_usual_order(tool.parameters))]
    with blaming(f"the schema of the tool {tool.name}", "tools"):
        orders = dict.fromkeys(_ArgumentRules(rules, form, schema).arguments() for schema in schemas)
    return rules.rule(f"{opening} {rules.rule(*orders)} {literal(tail)}")


def _any_arguments(rules: Rules, form: CallFormat, tail: str) -> str:
    syntax = form.arguments
    if isinstance(syntax, KeywordArguments):
        member = rules.rule(f"/[\\w.:\\/-]+=/ {rules.rule(json_rule({}))}")
        return f'({member} (", " {member})*)? {literal(tail)}'
    if isinstance(syntax, TaggedArguments) and tail:
        return rules.terminal(f"{_text_without(tail.strip())} {literal(tail)}")
    if isinstance(syntax, TaggedArguments):
        return _any_tags(rules, syntax)
    if syntax.quote:
        string = f"{literal(syntax.quote)} {_text_without(syntax.quote)} {literal(syntax.quote)}"
        return rules.terminal(rf'"{{" ({string})? (/[^<]/ | /[:,\[{{]/ {string})* "}}"')
    any_object = rules.rule(json_rule({"type": "object"}, separators=syntax.separators))
    return f"{any_object} {literal(tail)}"


def _any_tags(rules: Rules, syntax: TaggedArguments) -> str:
    head, _, closer = syntax.pattern.partition("$value")
    opening = " ".join('/[^<>"\\n]+/' if piece.startswith("$") else literal(piece) for piece in pieces(head))
    return f"{rules.terminal(f'{opening} {_text_without(closer.strip())} {literal(closer)}')}*"


def _text_without(marker: str, text: str | None = None) -> str:
    return f"(({text or ANY_TEXT}) & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT}))"


class _ArgumentRules:
    """Writes the rules for the arguments that fit one schema.

    Whatever the format's syntax can't hold to the schema is written as JSON, which every format's reader accepts.
    """

    def __init__(self, rules: Rules, form: CallFormat, schema: JsonObject) -> None:
        self._rules = rules
        self._syntax = form.arguments
        self._schema = schema
        self._document = Document(schema)
        self._plain = PlainSchemas(self._document)

    def arguments(self) -> str:
        syntax = self._syntax
        separators = syntax.separators if isinstance(syntax, ObjectArguments) else (", ", ": ")
        as_json = json_rule(self._schema, separators=separators)  # This also refuses what can't be enforced.
        if not isinstance(syntax, ObjectArguments) or syntax.quote:
            with suppress(NotPlain):
                return self._object(self._schema, self._argument)
        return self._rules.rule(as_json)

    def _object(self, schema: JsonObject, member_rule: Callable[[str, Json], str]) -> str:
        syntax = self._syntax
        properties, required = listed_properties(schema)
        keys = sorted(properties) if isinstance(syntax, ObjectArguments) else list(properties)
        members = [(member_rule(key, properties[key]), key in required) for key in keys]
        if isinstance(syntax, TaggedArguments):
            return self._rules.rule(" ".join(rule if needed else f"{rule}?" for rule, needed in members))
        if isinstance(syntax, KeywordArguments):
            return self._separated(members, ", ")
        return self._rules.rule(f'"{{" {self._separated(members, syntax.separators[0])} "}}"')

    def _separated(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Returns the rule for members in order, of which the optional ones may be left out."""
        options = [""]  # the ways to write the members from this one on, when none came before
        rest = ""  # the same, when one did
        for rule, needed in reversed(members):
            options = [f"{rule} {rest}", *([] if needed else options)]
            following = f"{literal(separator)} {rule}"
            rest = self._rules.rule(f"{following} {rest}" if needed else f"({following})? {rest}")
        return self._rules.rule(*options)

    def _argument(self, key: str, schema: Json) -> str:
        syntax = self._syntax
        if isinstance(syntax, ObjectArguments) or (isinstance(syntax, TaggedArguments) and syntax.item):
            with suppress(NotPlain):
                return self._nested_member(key, schema)
        whole = property_schema(self._schema, key)
        if isinstance(syntax, TaggedArguments):
            return self._tagged_argument(syntax, key, whole, Expected(schema, self._document).types)
        if isinstance(syntax, KeywordArguments):
            constants = [literal(str(each)) for each in (True, False, None) if fits(each, whole)]
            value = self._rules.rule(self._rules.rule(json_rule(whole)), *constants)
            return self._rules.rule(f"{literal(key + '=')} {value}")
        value = self._rules.rule(json_rule(whole, separators=syntax.separators))
        return self._rules.rule(f"{literal(key + syntax.separators[1])} {value}")

    def _tagged_argument(self, syntax: TaggedArguments, key: str, schema: JsonObject, types: frozenset[str]) -> str:
        options = []
        for kind in sorted(types) or JSON_TYPES:
            with suppress(SchemaError):  # The schema as a whole has passed, so no value of this type fits it.
                options.append(self._tagged(syntax, key, kind, {**schema, "type": kind}))
        if not options:
            raise NotPlain
        return self._rules.rule(*options)

    def _tagged(self, syntax: TaggedArguments, key: str, kind: str, schema: JsonObject, inner: str = "") -> str:
        """Returns the expression for one member of one type. `inner` is the rule for nested markup, if it has any."""
        head, _, closer = fill(syntax.pattern, key=key, type=type_label(syntax, kind)).partition("$value")
        if kind != "string":
            return f"{literal(head)} {inner or self._rules.rule(json_rule(schema))} {literal(closer)}"
        forbidden = lead_of(syntax.pattern) if syntax.item else closer.strip()
        text = _text_without(forbidden, text_terminal(schema))
        return f"{literal(head)} {self._rules.terminal(f'{text} {literal(closer)}')}"

    def _nested_member(self, key: str, schema: Json) -> str:
        """Returns the rule for a member whose value is in the format's own syntax all the way down."""
        syntax = self._syntax
        if isinstance(syntax, ObjectArguments):
            return self._rules.rule(f"{literal(key + syntax.separators[1])} {self._quoted_value(syntax, schema)}")
        assert isinstance(syntax, TaggedArguments)
        options = []
        with self._plain.options(schema) as plain:
            for option in plain:
                inner = ""
                if option["type"] == "object":
                    inner = self._object(option, self._nested_member)
                elif option["type"] == "array":
                    inner = self._items(option, self._nested_member(syntax.item, option.get("items")), "")
                options.append(self._tagged(syntax, key, option["type"], option, inner))
        return self._rules.rule(*options)

    def _quoted_value(self, syntax: ObjectArguments, schema: Json) -> str:
        options = []
        with self._plain.options(schema) as plain:
            for option in plain:
                if option["type"] == "object":
                    options.append(self._object(option, self._nested_member))
                elif option["type"] == "array":
                    item = self._quoted_value(syntax, option.get("items"))
                    options.append(f'"[" {self._items(option, item, syntax.separators[0])} "]"')
                elif option["type"] == "string":
                    text = _text_without(syntax.quote, text_terminal(option))
                    options.append(self._rules.terminal(f"{literal(syntax.quote)} {text} {literal(syntax.quote)}"))
                else:
                    options.append(self._rules.rule(json_rule(option)))
        return self._rules.rule(*options)

    def _items(self, schema: JsonObject, item: str, separator: str) -> str:
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        more = f"({literal(separator)} {item}){{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} {more}"
        return self._rules.rule(items) if fewest else self._rules.rule(items, "")
