import logging

import pytest
from support.templates import CHATML, TEMPLATES, conversation

from warmlm.chat.messages import Message, Tool, ToolCall
from warmlm.chat.templates import limits
from warmlm.chat.templates.template import Template
from warmlm.errors import RequestError

STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
HOISTING = (
    "{% for m in messages if m.role == 'system' %}[system]{{ m.content }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
CLOCK = Tool("clock", "Tells the time", {"type": "object", "properties": {"zone": {"type": "string"}}})
CALLS = (ToolCall("x", "clock", {"zone": "UTC"}), ToolCall("y", "clock", {"zone": "CET"}))
RESULTS = (Message("tool", "noon", tool_call_id="x"), Message("tool", "later", tool_call_id="y"))
EXCHANGE = (("user", "When?"), Message("assistant", tool_calls=CALLS[:1]), RESULTS[0])


def text_of(source, *messages, **options):
    return Template.from_jinja(source, {}).apply(conversation(*messages, **options))


def refusing(condition):
    """Returns a template with Mistral's calls that raises for a message `m` that meets the condition."""
    check = "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
    return check + TEMPLATES["mistral"]


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_call_format_is_recognised(name):
    assert Template.from_jinja(TEMPLATES[name], {}).call_format.name == name


def test_developer_is_system_unless_the_template_knows_it():
    assert text_of(CHATML, ("developer", "a"), ("user", "b")) == text_of(CHATML, ("system", "a"), ("user", "b"))
    assert "developer\na" in text_of("{# developer #}" + CHATML, ("developer", "a"), ("user", "b"))


@pytest.mark.parametrize("source", [CHATML, STRICT, HOISTING])
def test_a_late_system_message_stays_in_its_place(source):
    history = [("system", "<a>"), ("user", "<b>"), ("assistant", "<c>")]
    text = text_of(source, *history, ("system", "<d>"), ("user", "<e>"))
    assert in_order(text, "<a>", "<b>", "<c>", "<d>", "<e>")
    assert text.startswith(text_of(source, *history[:2]))


def test_a_template_that_refuses_says_why():
    with pytest.raises(RequestError, match="no questions"):
        text_of("{{ raise_exception('no questions') if '?' in messages[0].content }}" + CHATML, ("user", "Why?"))


def test_the_user_opens_a_chat_only_where_the_template_needs_that():
    greeted = (("assistant", "a"), ("user", "b"))
    assert text_of(STRICT, *greeted) == "[user]Go on.[assistant]a[user]b"
    assert text_of(HOISTING, *greeted) == "[assistant]a[user]b"
    needs_question = "{{ raise_exception('no') if not messages | selectattr('role', 'eq', 'user') | list }}"
    text = text_of(needs_question + TEMPLATES["qwen3_coder"], *EXCHANGE[1:], tools=(CLOCK,))
    assert in_order(text, "user\nGo on.", "<function=clock>", "tool\nnoon")


def test_variables_reach_the_template_but_cannot_replace_it():
    assert text_of("{{ mood }}", ("user", "a"), variables={"mood": "{{ 7 }}"}) == "{{ 7 }}"
    with pytest.raises(RequestError, match="can't set chat_template"):
        text_of(CHATML, ("user", "a"), variables={"chat_template": "x"})


def test_the_template_for_tools_is_used_only_with_tools():
    sources = {"default": CHATML, "tool_use": TEMPLATES["mistral"]}
    assert text_of(sources, ("user", "a")) == text_of(CHATML, ("user", "a"))
    assert "[TOOL_CALLS]" in text_of(sources, *EXCHANGE, tools=(CLOCK,))


def test_tools_are_taught_to_a_template_that_knows_none():
    text = text_of(CHATML, *EXCHANGE, tools=(CLOCK,))
    assert text.startswith("<|im_start|>system\n") and "Tells the time" in text
    assert '{"name": "clock", "arguments": {"zone": "UTC"}}' in text and "user\nThe result of clock is: noon" in text
    assert "in a sentence" not in text


@pytest.mark.parametrize("source", [CHATML, TEMPLATES["hermes"]])
def test_a_model_with_tools_is_told_the_schema_of_its_answer_after_a_result(source):
    text = text_of(source, *EXCHANGE, tools=(CLOCK,), schema={"title": "Hour"})
    assert in_order(text, "noon", '{"title": "Hour"}')


def test_calls_are_written_in_the_models_format_for_a_template_that_only_lists_tools():
    text = text_of("List of tools: {{ tools | tojson }}" + CHATML, *EXCHANGE, tools=(CLOCK,))
    assert '<|tool_call_start|>[clock(zone="UTC")]<|tool_call_end|>' in text and "tool\nnoon" in text


def test_two_calls_become_two_exchanges_for_a_template_that_takes_one():
    source = refusing("(m.tool_calls or []) | length > 1")
    text = text_of(source, ("user", "When?"), Message("assistant", tool_calls=CALLS), *RESULTS[::-1], tools=(CLOCK,))
    assert in_order(text, "UTC", "noon", "CET", "later") and text.count("[TOOL_CALLS]") == 2


def test_a_fallback_keeps_the_models_format_and_is_logged(caplog):
    source = refusing("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'")
    text = text_of(source, *EXCHANGE, ("user", "Hurry."), tools=(CLOCK,))
    assert "[TOOL_CALLS]clock" in text and "noon\n\nHurry." in text
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_only_the_tool_whose_schema_the_template_refuses_is_simplified():
    source = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() if p.enum %}"
    source += "{{ '' + p.enum[0] }}{% endfor %}{% endfor %}" + TEMPLATES["mistral"]
    level = Tool("level", "Sets it", {"type": "object", "properties": {"n": {"type": "integer", "enum": [1, 2]}}})
    text = text_of(source, *EXCHANGE, tools=(CLOCK, level))
    assert '"zone": {"type": "string"}' in text and r'"description": "{\"enum\": [1, 2]}"' in text


@pytest.mark.parametrize(
    ("asked", "given"), [("low", "low"), ("high", "xhigh"), ("max", "xhigh"), ("none", "low"), ("utmost", "medium")]
)
def test_an_unknown_effort_becomes_the_nearest_that_the_template_knows(asked, given):
    source = "{% set effort = reasoning_effort | default('medium') %}{% if effort not in ['low', 'medium', 'xhigh'] %}"
    source += "{{ raise_exception('no') }}{% endif %}{{ effort }}:" + CHATML
    assert text_of(source, ("user", "a"), variables={"reasoning_effort": asked}).startswith(given + ":")


@pytest.mark.parametrize(
    ("runaway", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% for a in range(999) %}{{ 'x' * 9999 }}{% endfor %}", "characters"),
        ("{{ 'x' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
    ],
)
def test_a_template_that_runs_away_costs_one_request(monkeypatch, runaway, limit):
    monkeypatch.setattr(limits, "MAX_STEPS", 5000)
    monkeypatch.setattr(limits, "MAX_LENGTH", 2**20)
    template = Template.from_jinja("{% if messages[0].content == 'spin' %}" + runaway + "{% endif %}" + CHATML, {})
    with pytest.raises(RequestError, match=f"chat template was stopped.*{limit}"):
        template.apply(conversation(("user", "spin")))
    assert "Hello" in template.apply(conversation(("user", "Hello")))


def test_a_template_that_is_out_of_time_is_stopped(monkeypatch):
    template = Template.from_jinja(CHATML, {})
    monkeypatch.setattr(limits, "MAX_SECONDS", -1)
    with pytest.raises(RequestError, match="seconds"):
        template.apply(conversation(("user", "Hello")))


@pytest.mark.parametrize(
    ("source", "reason"), [(" \n", "empty"), ("{% if %}", "expression"), ("{{ 9**(9**9) }}", "bits")]
)
def test_a_template_that_cannot_work_is_refused_at_once(source, reason):
    with pytest.raises(RequestError, match=reason):
        Template.from_jinja(CHATML, {}).with_source(source)


def test_a_template_cannot_reach_into_python_or_change_a_request():
    with pytest.raises(RequestError, match="unsafe"):
        text_of("{{ messages.__class__.__mro__ }}", ("user", "a"))
    variables = {"seen": [1]}
    assert text_of("{% set _ = seen.append(2) %}{{ seen }}", ("user", "a"), variables=variables) == "[1, 2]"
    assert variables == {"seen": [1]}
