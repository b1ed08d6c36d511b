"""JSON schemas: what real libraries write is taken, every reply is valid, and the rest is refused by name."""

import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from support.walks import allows, constraint_for, walk

from warmlm.chat.schema import SchemaError, arguments_schema, blaming, json_rule, property_schema, text_terminal
from warmlm.errors import RequestError

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = pydantic.Field(max_length=2)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


PYDANTIC_TYPES = [
    pathlib.Path,
    pydantic.UUID1,
    pydantic.UUID4,
    pydantic.SecretStr,
    pydantic.Base64Bytes,
    pydantic.Base64UrlBytes,
    pydantic.AnyUrl,
    pydantic.HttpUrl,
    pydantic.IPvAnyAddress,
    pydantic.IPvAnyNetwork,
    pydantic.IPvAnyInterface,
    pydantic.JsonValue,
    bytes,
    set[str],
    frozenset[Colour],
    pydantic.conset(pydantic.conint(ge=0, le=3), min_length=4),
    dict[Colour, int],
    dict[Level, int],
    dict[uuid.UUID, bool],
    dict[pydantic.constr(pattern="^a"), bool],
    dict[pydantic.constr(min_length=2, max_length=4), bool],
    datetime.date,
    datetime.time,
    datetime.datetime,
    datetime.timedelta,
    fractions.Fraction,
    ipaddress.IPv4Network,
    tuple[int, str],
    tuple[()],
    pydantic.constr(pattern=r"^\w+\W\w{2,30}$", max_length=40),
    pydantic.confloat(gt=0, lt=1),
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
]


@pytest.mark.parametrize("annotation", PYDANTIC_TYPES, ids=range(len(PYDANTIC_TYPES)))
def test_pydantic_reads_back_every_reply(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    constraint = constraint_for(adapter.json_schema())
    for seed in range(8):
        adapter.validate_json(walk(constraint, seed))


DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
EITHER = {"properties": {"a": INTEGER, "b": INTEGER}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^\w+$"}, ["Zoë", "李"], ["a b"]),
        ({"pattern": r"^\w+$", **DRAFT}, ["Zoe"], ["Zoë"]),
        ({"pattern": r"^[\w-.]+[[&]{$"}, ["a-.[{", "a&{"], ["a/[{"]),
        ({"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,}$"}, ["abC1"], ["abc1", "abCd", "C1"]),
        ({"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, ["a.b."], [".a", "a..b"]),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}, ["-1.5"], ["-.", ""]),
        ({"pattern": "^(?!tmp).*$"}, ["tm", "tmq", ""], ["tmp", "tmp1"]),
        ({"type": "string", "format": "semver"}, ["anything"], [1]),
        ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
        ({"format": "uri"}, ["https://a.example:8080/b?c=d#e", "mailto:a@b.example", "file:///a"], ["a b"]),
        ({"format": "ipv6"}, ["::", "::1", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1:2", ":::"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [0, -(2**62), 2**62], [2**63]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [0, 2**62], [-1, 2**64]),
        ({"type": "number", "minimum": -1.8e307, "maximum": 1.8e307}, [-1.5, 10**15], ["1"]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, [2, 3], [1, 4]),
        ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"a b": 1}], [{"a": "b"}]),
        ({"propertyNames": {"enum": ["a", "b"]}, "required": ["b"]}, [{"a": 1, "b": 2}], [{"b": 1, "c": 1}, {}]),
        ({"properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]),
        ({"type": "string", "not": {"enum": ["no", "none"]}}, ["", "n", "non", "nones", "yes"], ["no", "none"]),
        ({"type": "integer", "not": {"enum": [0, 5]}}, [-1, 3, 6], [0, 5]),
        ({**EITHER, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
        ({**EITHER, "dependentRequired": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
        ({**EITHER, "minProperties": 1, "maxProperties": 1}, [{"a": 1}, {"b": 1}], [{}, {"a": 1, "b": 1}]),
        ({"if": {"minimum": 10}, "then": {"multipleOf": 10}, **INTEGER}, [3, 20], [13]),
        ({"$ref": "#name", "$defs": {"a": {"$anchor": "name", **STRING}}}, ["a"], [1]),
        ({"$id": "https://a.example/s", "$ref": "t#/x", "$defs": {"a": {"$id": "t", "x": STRING}}}, ["a"], [1]),
        ({"uniqueItems": True, "items": STRING}, [["a", "ab", "", "a,"]], [["a", "b", "a"], ["", ""]]),
        ({"uniqueItems": True}, [[1, 10, True, [1], {"a": 1}, "1"]], [[10, 1, 10], [{"a": [1]}, {"a": [1]}]]),
        (record(a={"uniqueItems": True}, b={}), [{"a": [[1, 1]], "b": [1, 1]}], [{"a": [1, 1], "b": 1}]),
    ],
)
def test_a_schema_allows_its_values_and_no_others(schema, valid, invalid):
    constraint = constraint_for(schema)
    assert [value for value in valid if not allows(constraint, value)] == []
    assert [value for value in invalid if allows(constraint, value)] == []


def random_schema(chance, depth):
    def member():
        return random_schema(chance, depth - 1)

    makers = {
        "type": lambda: chance.sample(["null", "boolean", "integer", "string", "array", "object"], 2),
        "enum": lambda: chance.sample([None, True, 0, 1, 2, "", "a", "ab", [1], {"a": 1}], 3),
        "minimum": lambda: chance.randrange(3),
        "exclusiveMaximum": lambda: chance.randrange(4),
        "maxLength": lambda: chance.randrange(3),
        "pattern": lambda: chance.choice(["^a", "b", "a+b$"]),
        "minItems": lambda: chance.randrange(3),
        "minProperties": lambda: 1,
        "maxProperties": lambda: chance.randrange(3),
        "required": lambda: chance.sample("abc", chance.randrange(3)),
        "dependentRequired": lambda: {"a": ["b"]},
        "additionalProperties": lambda: False,
    }
    if depth:
        makers |= dict.fromkeys(["not", "if", "then", "else", "items", "propertyNames"], member)
        makers |= dict.fromkeys(["oneOf", "anyOf", "allOf", "prefixItems"], lambda: [member(), member()])
        makers["properties"] = lambda: {name: member() for name in chance.sample("abc", 2)}
    return {keyword: makers[keyword]() for keyword in chance.sample(list(makers), chance.randrange(1, 5))}


def test_every_reply_fits_whatever_keywords_are_combined():
    replies = 0
    for seed in range(150):
        schema = random_schema(random.Random(seed), 3)
        try:
            constraint = constraint_for(schema)
        except RequestError:
            continue
        for attempt in range(4):
            text = walk(constraint, attempt, limit=300)
            if text is None:  # chance seldom finds the end of an unanchored pattern
                continue
            value = json.loads(text)
            assert jsonschema.Draft202012Validator(schema).is_valid(value), (schema, value)
            replies += 1
    assert replies > 400


def test_unique_items_hold_inside_a_call_and_not_in_the_text_around_it():
    rule = json_rule(record(tags={"type": "array", "uniqueItems": True}))
    constraint = constraint_for(grammar=f'start: before {rule} "</call>"\nbefore[lazy]: /(?s:.*)/ "<call>"')
    assert allows(constraint, b'" {"tags": [1, 1]} <call>{"tags": [1, 2]}</call>')
    assert not allows(constraint, b'<call>{"tags": [1, 1]}</call>')


def test_a_draft_is_cut_before_it_repeats_an_item():
    constraint = constraint_for({"items": {"enum": ["red", "rose", "blue"]}, "uniqueItems": True}, begun='["red"')
    assert bytes(constraint.allowed_start(list(b', "rose", "red"]'))) == b', "rose", "'
    assert not constraint.allowed(list(b', "r'))[ord("e")]
    assert constraint.allowed([])[ord("]")]


def chain(length):
    links = {f"d{index}": record(x={"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"$defs": {**links, f"d{length}": INTEGER}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (record(a=record(b={"type": "array", "items": {"contains": STRING}})), r"field a\.b\[\]: .*contains"),
        (record(a={"pattern": "a(?<!b)"}), "field a: .*lookaround"),
        (record(a={"pattern": r"(a)\1"}), "field a: .*backreferences"),
        (record(a={"$ref": "https://a.example/other"}), "field a: .*points to nothing"),
        (record(a=record(b={"type": "integer", "minimum": 2, "maximum": 1})), r"field a\.b: no value fits"),
        (record(a={"type": "text"}), "field a: type must be"),
        (record(a={"minLength": "2"}), "field a: minLength must be"),
        (record(a={"const": 2**60}), "field a: .*limit"),
        (chain(1000), "too deep .*limit"),
        ({"$ref": "#"}, "too deep .*limit"),
        ({"properties": dict.fromkeys(map(str, range(5001)), True)}, "too many properties .*limit"),
        (record(a={"pattern": "[" * 9999}), "field a: .*unclosed"),
    ],
)
def test_a_refusal_names_the_schema_the_field_and_the_cause(schema, words):
    with pytest.raises(SchemaError, match=f"^the tool's schema .*{words}") as caught, blaming("the tool's schema", "p"):
        json_rule(schema)
    assert caught.value.param == "p"


def test_options_that_multiply_without_end_are_refused(monkeypatch):
    monkeypatch.setattr("warmlm.chat.schema.limits.MAX_STEPS", 5000)
    with pytest.raises(SchemaError, match="too many options"):
        json_rule({"dependentRequired": {f"a{index}": [f"b{index}"] for index in range(40)}})


def test_a_long_chain_within_the_limit_is_served():
    assert walk(constraint_for(chain(90)), 0).startswith('{"x": ' * 90)


def test_a_schema_cannot_set_llguidances_own_options():
    assert not allows(constraint_for({**INTEGER, "x-guidance": {"whitespace_flexible": True}}), b" 1")


def test_a_tool_takes_only_its_listed_parameters_unless_it_requires_others():
    assert not allows(constraint_for(arguments_schema({"properties": {"a": INTEGER}})), {"b": 1})
    assert allows(constraint_for(arguments_schema({"properties": {"a": INTEGER}, "required": ["b"]})), {"b": 1})


def test_one_parameter_keeps_its_references():
    parameters = record(**{"a/b": {"items": {"$ref": "#/$defs/n"}}}) | {"$defs": {"n": INTEGER}}
    constraint = constraint_for(property_schema(parameters, "a/b"))
    assert allows(constraint, [1]) and not allows(constraint, ["1"])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": ['a"', "b", 1]}, b'a"', b"1"),
        ({"pattern": "^a/|b$", "maxLength": 3}, b"\n\nb", b"a/bb"),
        ({"format": "date"}, b"2024-01-01", b"2024-01-01 "),
    ],
)
def test_unquoted_text_keeps_the_rules_of_its_string(schema, valid, invalid):
    constraint = constraint_for(grammar=f"start: TEXT\nTEXT: {text_terminal(schema)}")
    assert allows(constraint, valid) and not allows(constraint, invalid)
    assert text_terminal(STRING) is None
