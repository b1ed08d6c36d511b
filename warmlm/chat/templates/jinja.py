"""Runs a Jinja chat template as transformers does, but within limits on steps, time and output."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from types import BuiltinMethodType
from typing import NoReturn, TypeVar

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmlm.chat.templates.limits import Meter, TemplateLimit, check_length, join_within_limit
from warmlm.json_types import Json, JsonObject

_MAX_INTEGER_BITS = 2**16
_DICT_ATTRIBUTES = frozenset(dir(dict))

_T = TypeVar("_T")

_meter: ContextVar[Meter] = ContextVar("meter")


def _sized(value: _T) -> _T:
    if isinstance(value, str | list | tuple):
        check_length(len(value))
    return value


def _metered(items: Iterable[_T]) -> Iterator[_T]:
    meter = _meter.get()
    for item in items:
        meter.step()
        yield item


@jinja2.pass_context  # This keeps Jinja from calling it while it compiles.
def _written(context: Context, value: _T) -> _T:
    if isinstance(value, str):
        _meter.get().write(len(value))
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        # Kimi's templates keep a queue of call ids. The lists that a template is given are its own copies.
        is_queue_method = type(obj) is list and attr in ("append", "pop")
        return is_queue_method or super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: object, attribute: str) -> object:
        """Reads a message's fields without the sandbox's checks, which are most of the cost of a long history."""
        if type(obj) is not dict:
            return super().getattr(obj, attribute)
        if attribute == "get":
            return obj.get
        if attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: object, /, *args: object, **kwargs: object) -> object:
        _meter.get().step()
        if type(function) is BuiltinMethodType and type(function.__self__) is dict and function.__name__ == "get":
            return function(*args)
        return _sized(super().call(context, function, *map(_sized, args), **kwargs))

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        """Refuses a huge product or power before it is computed, since that one step can't be interrupted."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise TemplateLimit(f"it went past the limit of {_MAX_INTEGER_BITS} bits for a number")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: Json,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's own filter, which escapes for HTML. It also takes the generators that `map` returns."""
    listed = list(value) if isinstance(value, Iterator) else value
    return json.dumps(listed, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols], finalize=_written)
_SANDBOX.filters.update(tojson=_to_json, metered=_metered, sized=_sized)
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)


def _through(name: str, expression: nodes.Node) -> nodes.Filter:
    return nodes.Filter(expression, name, [], [], None, None, lineno=expression.lineno)


def _compile(source: str) -> jinja2.Template:
    """Compiles a template whose loops and assignments report to the meter."""
    tree = _SANDBOX.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _through("metered", loop.iter)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _through("sized", assignment.node)
    return _SANDBOX.from_string(tree.set_environment(_SANDBOX))  # type: ignore[arg-type]


class JinjaRenderer:
    """Renders messages with one template, or with the `default` or `tool_use` one of several named templates."""

    def __init__(self, sources: Mapping[str, str], special_tokens: JsonObject) -> None:
        default = sources.get("default") or next(iter(sources.values()))
        self._default = _compile(default)
        self._for_tools = _compile(sources["tool_use"]) if "tool_use" in sources else self._default
        self._presets = {"tools": None, "documents": None, **special_tokens}

    def __call__(self, messages: list[JsonObject], **variables: Json) -> str:
        template = self._for_tools if variables.get("tools") else self._default
        _meter.set(Meter())
        return join_within_limit(template.generate({**self._presets, **variables, "messages": messages}))
