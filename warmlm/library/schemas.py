"""Turns Python types and functions into JSON schemas, and a model's JSON back into their values.

msgspec does the work. A pydantic class is left to pydantic, which the program that defined it has imported.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Annotated, Any, get_args, get_origin

import msgspec

from warmlm.errors import RequestError
from warmlm.json_types import JsonObject

# A parameter's line in a docstring, in Google's style or Sphinx's, with the lines that continue it.
_PARAMETER = re.compile(r"^(?:( +)|:param (?:.+ )?)(\w+)(?: \(.*?\))?:\s(.*(?:\n(?(1)\1) +.*)*)", re.MULTILINE)
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises):|:(?:param|returns?|raises)\b)", re.MULTILINE)


def response_format(kind: Any) -> JsonObject:
    """Return the output format for a type."""
    try:
        return {"type": "json_schema", "json_schema": {"schema": _schema_of(kind)}}
    except (TypeError, NameError) as error:
        raise RequestError(f"response_format {kind!r} has no JSON schema: {error}", "response_format") from None


def parse(kind: Any, text: str) -> Any:
    """Return the value of this type that a JSON text stands for. Raises `ValueError`."""
    if _is_pydantic(kind):
        return _adapter(kind).validate_json(text)
    return msgspec.json.decode(text, type=kind, dec_hook=_parse_member)


def name_of(function: Callable[..., object]) -> str:
    return name_of(function.func) if isinstance(function, partial) else getattr(function, "__name__", "")


def tool_for(function: Callable[..., object]) -> JsonObject:
    """Describe a function as a tool. It is strict, so that the model's arguments fit its signature."""
    name = name_of(function)
    if not name.isidentifier():
        raise RequestError(f"a function in tools needs a name, and {function!r} has none; define it with def", "tools")
    try:
        parameters = _schema_of(_parameters_of(function))
    except (TypeError, NameError, ValueError) as error:
        raise RequestError(f"the parameters of {name} have no JSON schema: {error}", "tools") from None
    parameters.pop("title")
    description = _SECTION.split(_docstring(function))[0].strip()
    definition = {"name": name, "description": description, "parameters": parameters, "strict": True}
    return {"type": "function", "function": definition}


def bind(function: Callable[..., object], arguments: str) -> Callable[[], object]:
    """Return a call of a function with a model's arguments, as the types that it declares. Raises `ValueError`."""
    given = msgspec.json.decode(arguments, type=dict[str, Any])
    values = parse(_parameters_of(function), arguments)
    return partial(function, **{name: getattr(values, name) for name in given})


def as_text(result: object) -> str:
    """Write a tool's result for the model."""

    def plain(value: object) -> object:
        return _adapter(type(value)).dump_python(value, mode="json") if _is_pydantic(type(value)) else str(value)

    return result if isinstance(result, str) else msgspec.json.encode(result, enc_hook=plain).decode()


def _parameters_of(function: Callable[..., object]) -> type[msgspec.Struct]:
    """Return a class with a field for each parameter. What a `partial` has bound is hidden from the model."""
    described = {name: " ".join(text.split()) for _, name, text in _PARAMETER.findall(_arguments_section(function))}
    bound: Mapping[str, object] = function.keywords if isinstance(function, partial) else {}
    fields: list[Any] = []
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} is positional-only, and a model names its arguments")
        kind: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
        notes = get_args(kind)[1:] if get_origin(kind) is Annotated else ()
        description = next((note for note in notes if isinstance(note, str)), described.get(name))
        if description:
            kind = Annotated[kind, msgspec.Meta(description=description)]
        # The function fills in its own defaults, which need not be JSON.
        fields.append((name, kind) if parameter.default is parameter.empty else (name, kind, msgspec.UNSET))
    return msgspec.defstruct("Parameters", fields, kw_only=True, forbid_unknown_fields=True)


def _docstring(function: Callable[..., object]) -> str:
    return _docstring(function.func) if isinstance(function, partial) else inspect.getdoc(function) or ""


def _arguments_section(function: Callable[..., object]) -> str:
    return re.split(r"^(?:Returns|Raises):", _docstring(function), flags=re.MULTILINE)[0]


def _schema_of(kind: Any) -> JsonObject:
    if _is_pydantic(kind):
        return dict(_adapter(kind).json_schema())
    definitions: JsonObject = {}

    def member_schema(member: type) -> JsonObject:
        if not _is_pydantic(member):
            raise TypeError(f"{member.__name__} is not a dataclass, a pydantic class or a type of JSON")
        schema = _schema_of(member)
        definitions.update(schema.pop("$defs", {}))
        return schema

    schema = msgspec.json.schema(kind, schema_hook=member_schema)
    definitions |= schema.pop("$defs", {})
    # Templates look for a tool's properties at the top of its schema.
    if "$ref" in schema:
        reference = schema["$ref"]
        name = reference.rpartition("/")[2]
        is_recursive = f"'{reference}'" in str(definitions)
        schema = dict(definitions[name] if is_recursive else definitions.pop(name))
    return schema | ({"$defs": definitions} if definitions else {})


def _parse_member(kind: type, value: object) -> object:
    return parse(kind, msgspec.json.encode(value).decode())


def _is_pydantic(kind: object) -> bool:
    return hasattr(kind, "__pydantic_validator__")


def _adapter(kind: type) -> Any:
    return import_module("pydantic").TypeAdapter(kind)
