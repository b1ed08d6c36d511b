import pytest

from warmlm.chat.formats.values import Expected
from warmlm.chat.schema.document import Document

ROOT = Document({"$defs": {"n": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}})


@pytest.mark.parametrize(
    ("value", "schema", "coerced"),
    [
        (7.5, {"type": "integer"}, 7.5),
        ("7.0", {"type": ["integer", "null"]}, 7),
        ("null", {"anyOf": [{"type": "integer"}, {"type": "null"}]}, None),
        ("7", {"type": ["integer", "string"]}, "7"),
        ("7", {"anyOf": [{"type": "integer"}, {"const": "7"}]}, "7"),
        ("7", {"enum": [7, 8]}, 7),
        ("True", {"type": "boolean"}, True),
        (7, {"type": "string"}, "7"),
        ('[1.0, "2"]', {"type": "array", "items": {"$ref": "#/$defs/n"}}, [1, 2]),
        ({"a": "1"}, {"type": "object", "additionalProperties": {"allOf": [{"$ref": "#/$defs/n"}]}}, {"a": 1}),
        ("x", {"$ref": "#/$defs/loop"}, "x"),
        ({"a": 1}, {"type": [{}], "properties": 3}, {"a": 1}),
    ],
)
def test_a_value_gets_the_type_of_its_schema(value, schema, coerced):
    assert repr(Expected(schema, ROOT).coerce(value)) == repr(coerced)


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        (" 3.10\n", {"type": "string"}, " 3.10\n"),
        (" 3.10\n", {"type": "number"}, 3.1),
        ("3.10", {"type": ["string", "number"]}, "3.10"),
        ("3.1", {"type": ["string", "number"]}, 3.1),
        ("null", {"type": ["string", "null"]}, None),
        ("12", {"type": ["string", "null"]}, "12"),
        ("{'a': [True]}", {"type": "object"}, {"a": [True]}),
        ('"quoted"', {}, '"quoted"'),
        ("007", {}, "007"),
        ("7", {}, 7),
    ],
)
def test_text_without_quotes_stays_text_unless_it_is_plainly_another_value(text, schema, value):
    assert repr(Expected(schema, ROOT).from_text(text)) == repr(value)


@pytest.mark.parametrize(
    ("reference", "value"),
    [
        ("#/$defs/a~1b", 7),
        ("#/$defs/list%5Bint%5D", 7),
        ("#/$defs/either/anyOf/0", 7),
        ("#count", 7),
        ("count.json", 7),
        ("#/$defs/missing", "7"),
        ("http://[", "7"),
    ],
)
def test_a_reference_means_what_it_does_in_a_grammar(reference, value):
    integer = {"type": "integer"}
    definitions = {"a/b": integer, "list[int]": integer, "either": {"anyOf": [integer]}}
    definitions |= {"anchored": {"$anchor": "count", **integer}, "named": {"$id": "count.json", **integer}}
    parameters = {"$id": "https://example.com/tool", "properties": {"n": {"$ref": reference}}, "$defs": definitions}
    assert Expected.of_arguments(parameters).coerce({"n": "7"}) == {"n": value}


def test_strings_of_json_inside_each_other_are_converted_only_to_a_bounded_depth():
    text = "[]"
    for _ in range(12):
        escaped = text.replace("\\", "\\x5c").replace('"', "\\x22")
        text = "[" * 60 + f'"{escaped}"' + "]" * 60
    lists = {"type": "array", "items": {"$ref": "#"}}
    assert isinstance(Expected(lists, Document(lists)).coerce(text), list)
