"""Go's template language, and the values that Ollama gives it."""

import json
import random
from contextlib import suppress
from datetime import date, timedelta

import pytest
from support.go_templates import AGENT, ONE_TURN, TURNS

from warmlm.chat.templates import limits
from warmlm.chat.templates.go import GoRenderer
from warmlm.chat.templates.go.parser import MAX_DEPTH
from warmlm.chat.templates.go.values import Slice, to_json

ARGUMENTS = {"z": "<é>\n", "a": [1, None, {"y": True, "x": 2.0}], "small": 1e-7, "large": 1234567.5}
PROPERTIES = {
    "unit": {"enum": ["C", "F"], "description": "Of heat", "type": ["string", "null"], "default": "C"},
    "at": {"anyOf": [{"type": "integer"}, {"type": "object", "properties": {"y": {}, "x": {}}}]},
    "days": {"type": "array", "items": {"type": "integer"}},
}
PARAMETERS = {"properties": PROPERTIES, "required": ["at"], "type": "object"}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "g", "description": "", "parameters": {"type": "object"}}},
]
MESSAGES = [
    {"role": "user", "content": "héllo"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "content": "ok", "name": "f", "tool_call_id": "c"},
]
# It names the first call and the first tool's properties.
PRELUDE = (
    "{{ $messages := .Messages }}{{ $call := index (index $messages 1).ToolCalls 0 }}"
    "{{ $properties := (index .Tools 0).Function.Parameters.Properties }}"
)
G_AS_JSON = '{"name":"g","description":"","parameters":{"type":"object","properties":null}}'

# Go 1.26 gives these, with Ollama's functions and values.
AS_IN_GO = [
    ("a \n{{- 1 -}}\t b {{-1}} {{ 2 }}\u00a0{{- 3 }}", "a1b -1 2\u00a03"),
    ("a {{/* }} \n */}} b {{- /* c */ -}} c }}", "a  bc }}"),
    (r'{{ "}}\t\"\u00e9\xc3\xa9\101" }}{{ `\n{{` }}', '}}\t"ééA\\n{{'),
    ("{{ 'é' }} {{ 1.50 }} {{ +2 }} {{ true }}", "233 1.5 2 true"),
    ('{{ if 0 }}a{{ else if "" }}b{{ else if .Tools }}c{{ else }}d{{ end }}', "c"),
    ("{{if.Suffix}}a{{else}}{{ .Suffix }}{{end}}", "<no value>"),
    (
        "{{ with .System }}a{{ else with $call.ID }}{{ . }}{{ end }}{{ with 0 }}{{ else }}{{ .Think }}{{ end }}",
        "cfalse",
    ),
    (
        "{{ range $i, $m := .Messages }}{{ $i }}{{ $m.Role }}{{ $.Think }} {{ end }}",
        "0userfalse 1assistantfalse 2toolfalse ",
    ),
    ("{{ range $n := 5 }}{{ if eq $n 1 }}{{ continue }}{{ else if eq . 3 }}{{ break }}{{ end }}{{ . }}{{ end }}", "02"),
    ("{{ range .Suffix }}a{{ else }}b{{ end }}{{ range 1 }}c{{ else }}d{{ end }}", "bc"),
    ("{{ range 2 }}{{ range 0 }}{{ else }}{{ continue }}{{ end }}a{{ end }}b", "b"),
    ("{{ $x := 1 }}{{ if true }}{{ $x := print $x 2 }}{{ $x }}{{ end }},{{ $x }}", "1 2,1"),
    ("{{ $x := 1 }}{{ range 3 }}{{ $x = . }}{{ end }}{{ $x }}{{ if $x := 0 }}{{ else }}{{ $x }}{{ end }}", "20"),
    ('{{ or 0 "" "a" (len 1) }} {{ and 1 0 (len 1) }} {{ and 1 "b" }} {{ not $call }}', "a 0 b false"),
    ('{{ "b" | print "a" | printf "%s!" | len }} {{ 2 | or 0 }}', "3 2"),
    (
        '{{ eq 3 1 2 3 }} {{ ne "a" "a" }} {{ lt "B" "a" }} {{ le 2 2 }} {{ gt 1 2 }} {{ ge 1.5 1.0 }}',
        "true false true true false true",
    ),
    ('{{ eq .Suffix "" }} {{ eq .Suffix nil }} {{ eq .Think false }}', "false true true"),
    ('{{ len "héllo" }} {{ slice "héllo" 3 }} {{ slice "héllo" 0 3 }} {{ index "é" 1 }}', "6 llo hé 169"),
    ("{{ len (slice .Messages 3) }} {{ (index (slice (slice .Messages 1) 1 2) 0).ToolName }}", "0 f"),
    ('{{ print 1 2 "a" 3 nil }}|{{ println "a" 1 }}', "1 2a3 <nil>|a 1\n"),
    (
        '{{ printf "%3s|%-3v|%03d|%*s|%t|%%|%q" "é" 1 -5 2 "" true "a\\n\\"é\\x01" }}',
        '  é|1  |-05|  |true|%|"a\\n\\"é\\x01"',
    ),
    (
        "{{ $call.Function.Arguments }}",
        r'{"a":[1,null,{"x":2,"y":true}],"large":1234567.5,"small":1e-7,"z":"\u003cé\u003e\n"}',
    ),
    (
        "{{ range $k, $v := $call.Function.Arguments }}{{ $k }}={{ $v }};{{ end }}",
        "a=[1 <nil> map[x:2 y:true]];large=1.2345675e+06;small=1e-07;z=<é>\n;",
    ),
    ('{{ index $call.Function.Arguments "a" 2 "y" }} {{ $call.Function.Arguments.none }}', "true <no value>"),
    ("{{ slice .Tools 1 }}", f'[{{"type":"function","function":{G_AS_JSON}}}]'),
    ("{{ json (index .Tools 1).Function }} {{ json (index .Messages 0).ToolCalls }}", f"{G_AS_JSON} null"),
    ("{{ json $properties.unit }}", '{"type":["string","null"],"description":"Of heat","enum":["C","F"]}'),
    ("{{ json $properties.at }}", '{"anyOf":[{"type":"integer"},{"type":"object","properties":{"y":{},"x":{}}}]}'),
    ("{{ range $properties }}{{ .Type }}/{{ .Enum }};{{ end }}", "/[];array/[];[string null]/[C F];"),
    ("{{ range $properties }}{{ toTypeScriptType . }};{{ end }}", "number | Record<string, any>;any[];string | null;"),
    ("{{ $properties.days.Type.String }} {{ (index .Tools 0).Function.Parameters.Required }}", "array [at]"),
]


def render(source):
    return GoRenderer(PRELUDE + source)(MESSAGES, tools=TOOLS)


@pytest.mark.parametrize(("source", "expected"), AS_IN_GO)
def test_a_template_gives_what_it_gives_in_go(source, expected):
    assert render(source) == expected


def test_a_tools_function_prints_as_json():
    assert render("{{ (index .Tools 1).Function }}") == G_AS_JSON


def test_a_template_can_write_the_date():
    before = date.today()
    written = render('{{ currentDate "Jan 2" }} {{ yesterdayDate }}')
    assert written in [f"{day} {day - timedelta(days=1)}" for day in (before, date.today())]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ .Prompt ", "a {{ has no }}"),
        ("{{/* a }}", "a comment must end with"),
        ('{{ "a }}', "can't read"),
        ("{{ 0x10 }}", "can't read '0x10"),
        (r'{{ "\q" }}', "is not a valid string"),
        ("{{ 'ab' }}", "is not a valid character"),
        ("{{ }}", "expected a value, got }}"),
        ("{{ (len .System }}", r"expected \), got }}"),
        ("{{ if .System }}\n\n", "this if has no end"),
        ("{{ if 1 }}{{ else }}{{ else }}{{ end }}", "expected end, got else"),
        ("{{ end }}", "follows no if, with or range"),
        ("{{ break }}", "break is outside a range"),
        ("{{ if 1 }}{{ $x := 1 }}{{ end }}{{ $x }}", r"the variable \$x is not declared"),
        ("{{ range $a, $b }}{{ end }}", "two variables must be followed by :="),
        ("{{ upper .System }}", "there is no function named upper"),
        ("{{ len 1 2 }}", "len can't take 2"),
        ("{{ .System 1 }}", ".System is not a function"),
        ('{{ define "a" }}{{ end }}', "define is not supported"),
        ('{{ printf "%.2f" 1.0 }}', "'%.2f' is not supported"),
        ('{{ print .Response "</s>" }}', ".Response is supported only on its own"),
    ],
)
def test_a_template_that_cannot_be_run_is_refused_with_its_line(source, cause):
    with pytest.raises(ValueError, match=f"^line 3: .*{cause}"):
        GoRenderer("{{/* a\n*/ -}}\n" + source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ $call.Name }}", "a struct has no field Name"),
        ("{{ index .Messages 3 }}", "index: the index 3 is out of range"),
        ("{{ slice .Messages -1 }}", "slice: the index -1 is out of range"),
        ('{{ eq 1 "1" }}', "eq: can't compare an integer with a string"),
        ("{{ lt true false }}", "lt: can't compare a boolean with a boolean"),
        ("{{ len .Suffix }}", "len: a missing value has no items"),
        ('{{ range "ab" }}{{ end }}', "can't range over a string"),
        ('{{ printf "%d" "a" }}', "printf: %d can't format a string"),
        ('{{ printf "%s" }}', "printf: there are fewer values"),
    ],
)
def test_a_fault_while_rendering_names_its_line(source, cause):
    with pytest.raises(ValueError, match=f"^line 2: {cause}"):
        render("\n" + source)


@pytest.mark.parametrize(
    "nested",
    [
        lambda depth: "{{ if 1 }}" * depth + "1" + "{{ end }}" * depth,
        lambda depth: "{{ " + "or (" * depth + "1" + ")" * depth + " }}",
        lambda depth: "{{ 1" + " | print" * depth + " }}",
    ],
)
def test_nesting_has_a_limit(nested):
    assert render(nested(MAX_DEPTH - 1)) == "1"
    with pytest.raises(ValueError, match=f"nested more than {MAX_DEPTH} deep"):
        GoRenderer(nested(5000))


def test_a_long_chain_of_alternatives_is_not_nesting():
    assert render("{{ if 0 }}" + "{{ else if 0 }}" * 2000 + "{{ else }}a{{ end }}") == "a"


@pytest.mark.parametrize(
    ("runaway", "limit"),
    [
        ("{{ range 999999999999999999 }}{{ end }}", "steps"),
        ('{{ $s := "x" }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}', "characters"),
        ('{{ $s := "x" }}{{ range 99 }}{{ $s = json $s }}{{ end }}', "characters"),
        ('{{ range 999 }}{{ $s := printf "%99999s" "" }}{{ end }}', "characters"),
        ("{{ range 999 }}" + "x" * 9999 + "{{ end }}", "characters"),
        ('{{ printf "%*s" 999999999999 "" }}', "characters"),
    ],
    ids=range(6),
)
def test_a_template_that_runs_away_is_stopped(monkeypatch, runaway, limit):
    monkeypatch.setattr(limits, "MAX_STEPS", 5000)
    monkeypatch.setattr(limits, "MAX_LENGTH", 2**20)
    with pytest.raises(limits.TemplateLimit, match=limit):
        render(runaway)


def test_a_slice_shares_its_list():
    items = list(range(9))
    part = Slice(items).between(2, 8).between(1, 3)
    assert (list(part), part.items is items) == ([3, 4], True)


def test_json_reads_back_as_the_same_value():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('<>&"\\\n\0\u2028é😀a', k=5))
        value = {text: [rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 15), rng.getrandbits(80), text]}
        assert json.loads(to_json(value)) == value
        huge = rng.random() * 10.0 ** rng.randint(15, 300)
        assert float(to_json(huge)) == huge


def test_a_damaged_template_works_or_is_refused():
    rng = random.Random(0)
    sources = [AGENT, ONE_TURN, TURNS, *(PRELUDE + source for source, _ in AS_IN_GO)]
    rendered = 0
    for _ in range(1500):
        words = rng.choice(sources).split(" ")
        words[rng.randrange(len(words))] = rng.choice(rng.choice(sources).split(" "))
        with suppress(ValueError):
            GoRenderer(" ".join(words))(MESSAGES, tools=TOOLS, add_generation_prompt=rng.random() < 0.5)
            rendered += 1
    assert 50 < rendered < 1400
