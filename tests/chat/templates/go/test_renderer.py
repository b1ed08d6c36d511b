"""Whole prompts from Go templates."""

import pytest
from support.go_templates import AGENT, ONE_TURN, TURNS
from support.replies import TOOL
from support.templates import conversation, prompter_with

from warmlm.chat.messages import Message, Tool, ToolCall
from warmlm.chat.prompts.prompter import Prompter
from warmlm.chat.templates import limits
from warmlm.chat.templates.go import GoRenderer
from warmlm.chat.templates.template import Rendered, Template
from warmlm.errors import RequestError
from warmlm.models.checkpoint.tokenizer.turn_ends import unstated_end

CHAT = (("system", "S"), ("user", "a"), ("assistant", "b"), ("user", "c"))
CALL = ToolCall("x", "f", {"s": "Oslo", "n": 10**20 + 1})


def template_of(source):
    return Template(GoRenderer(source), source)


def text_of(source, *messages, **variables):
    return GoRenderer(source)([{"role": role, "content": content} for role, content in messages], **variables)


@pytest.mark.parametrize(
    ("source", "history", "opening"),
    [
        (
            TURNS,
            "<turn>user\nS</turn>\n<turn>user\na</turn>\n<turn>model\nb</turn>\n<turn>user\nc</turn>\n",
            "<turn>model\n",
        ),
        (
            AGENT,
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
            "<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nc<|im_end|>\n",
            "<|im_start|>assistant\n<think>",
        ),
        (ONE_TURN, "[S]Q: a</q>A: b</a>Q: c", "</q>A: "),
    ],
)
def test_a_chat_ends_with_the_opening_of_the_reply(source, history, opening):
    template = template_of(source)
    assert template.prompt_for(conversation(*CHAT)) == Rendered(history + opening, opening)
    assert template.apply(conversation(*CHAT), generation_prompt=False) == history
    assert template.prompt_for(conversation(*CHAT * 20)).opening == opening


@pytest.mark.parametrize(
    ("source", "continued", "closing", "opening"),
    [
        (TURNS, "<turn>user\na</turn>\n<turn>model\nb", "</turn>\n", "<turn>model\n"),
        (
            AGENT,
            "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb",
            "<|im_end|>\n",
            "<|im_start|>assistant\n<think>",
        ),
        ("U:{{ .Prompt }}</s>A:{{ .Response }}</s>", "U:a</s>A:b", "</s>", "A:"),
    ],
)
def test_a_last_reply_is_continued_or_closed_as_asked(source, continued, closing, opening):
    template = template_of(source)
    messages = (("user", "a"), ("assistant", "b"))
    assert template.apply(conversation(*messages, continues=True)) == continued
    assert template.apply(conversation(*messages), generation_prompt=False) == continued + closing
    assert template.apply(conversation(*messages)) == continued + closing + opening


@pytest.mark.parametrize(("source", "end"), [(TURNS, "</turn>"), (AGENT, "<|im_end|>"), (ONE_TURN, "</a>")])
def test_the_token_that_ends_a_reply_is_found(source, end):
    added = ("<turn>", "</turn>", "<|im_start|>", "<|im_end|>", "</q>", "</a>")
    assert unstated_end(template_of(source), added, known=()) == end


def test_neighbours_of_one_role_are_joined_but_results_are_not():
    source = "{{ .System }}{{ range .Messages }}|{{ .Content }}{{ end }}"
    messages = zip(("system", "user", "user", "tool", "tool", "system"), "SabcdT", strict=True)
    assert text_of(source, *messages) == "S\n\nT|S|a\n\nb|c|d|T"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ .System }}<{{ .Prompt }}>", "S<a>b<c>"),
        ("<{{ .Prompt }}>{{ if .Response }}({{ .Response }}){{ end }};", "<a>(b);<c>"),
        ("{{ if .Response }}old{{ end }}<{{ .Prompt }}>{{ .Response }};", "old<a>b;<c>"),
        ("{{ with .Prompt }}<{{ . }}>{{ end }}{{ if true }}:{{ .Response }}.{{ end }};", "<a>:b.;<c>:"),
    ],
)
def test_the_last_turn_of_an_older_template_stops_after_the_response(source, expected):
    assert text_of(source, *CHAT) == expected


def test_an_older_template_loses_no_message():
    assert text_of(ONE_TURN, ("user", "a"), ("assistant", ""), ("user", "b")) == "Q: a</q>A: </a>Q: b</q>A: "
    history = (("user", "a"), Message("assistant", tool_calls=(CALL,)), Message("tool", "9 °C", tool_call_id="x"))
    text = template_of(ONE_TURN).apply(conversation(*history, tools=(TOOL,)))
    assert '"name": "f"' in text.partition("Q: a")[0]
    assert "Oslo" in text and "The result of f is: 9 °C" in text


def test_an_agents_history_is_written_in_the_templates_own_format():
    template = template_of(AGENT)
    assert (template.call_format.name, template.traits.writes_calls) == ("hermes", True)
    history = (
        ("user", "a"),
        Message("assistant", "I'll look.", reasoning="Hm."),
        Message("assistant", tool_calls=(CALL,)),
        Message("tool", "9 °C", tool_call_id="x"),
    )
    tool = Tool("f", "Finds", {"type": "object", "properties": {"s": {"type": "string"}, "any": True}})
    assert template.apply(conversation(*history, tools=(tool,))) == (
        '<|im_start|>system\n\n{"name":"f","description":"Finds","parameters":'
        '{"type":"object","properties":{"any":{},"s":{"type":"string"}}}}<|im_end|>\n'
        "<|im_start|>user\na<|im_end|>\n"
        "<|im_start|>assistant\n<think>Hm.</think>I'll look.\n\n"
        '<tool_call>\n{"name": "f", "arguments": {"n":100000000000000000001,"s":"Oslo"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool\n9 °C<|im_end|>\n"
        "<|im_start|>assistant\n<think>"
    )


@pytest.mark.parametrize(
    ("shows_reasoning", "variables", "expected"),
    [
        (False, {}, "false false "),
        (True, {}, "true true medium"),
        (False, {"enable_thinking": True}, "true true medium"),
        (True, {"enable_thinking": False}, "true false "),
        (True, {"reasoning_effort": "none"}, "true false "),
        (False, {"reasoning_effort": "high"}, "true true high"),
        (True, {"reasoning_effort": "minimal", "enable_thinking": True}, "true true low"),
        (True, {"reasoning_effort": "xhigh", "enable_thinking": True}, "true true max"),
    ],
)
def test_a_request_sets_the_thinking_variables(shows_reasoning, variables, expected):
    reasoning = "{{ .Thinking }}" if shows_reasoning else ""
    source = (
        "{{ range .Messages }}" + reasoning + "{{ .Content }}{{ end }}{{ .IsThinkSet }} {{ .Think }} {{ .ThinkLevel }}"
    )
    assert template_of(source).apply(conversation(("user", "?"), variables=variables)) == "?" + expected


@pytest.mark.parametrize(("variables", "place"), [({}, "thinking"), ({"enable_thinking": False}, "content")])
def test_the_reply_is_read_from_where_the_template_leaves_off(variables, place):
    vocabulary = prompter_with().vocabulary
    prompter = Prompter(vocabulary, template_of(AGENT), context=1000)
    prompt = prompter.chat(conversation(("user", "<|im_end|> {{ .System }}"), variables=variables))
    assert prompt.reply_format.begins_in == place
    assert prompt.tokens.count(vocabulary.added["<|im_end|>"]) == 1
    assert "{{ .System }}" in vocabulary.decode(prompt.tokens)


def test_the_variables_are_those_that_the_template_reads():
    assert GoRenderer("{{ .Prompt }} .Tools").variables == {"prompt", "response"}
    source = "{{ range $i, $m := $.Messages }}{{ json $m.ToolCalls }}{{ end }}{{/* .Suffix */}}"
    assert GoRenderer(source).variables == {"$", "messages", "$m", "toolcalls"}


def test_the_steps_grow_with_the_history_and_no_faster(monkeypatch):
    template = template_of(TURNS)
    monkeypatch.setattr(limits, "MAX_STEPS", 10_000)
    assert template.apply(conversation(*CHAT[1:3] * 500, ("user", "c"))).count("</turn>") == 1001
    with pytest.raises(RequestError, match=r"chat template was stopped.*steps"):
        template.apply(conversation(*CHAT[1:3] * 5000, ("user", "c")))


def test_a_template_that_is_out_of_time_is_stopped(monkeypatch):
    template = template_of(ONE_TURN)
    monkeypatch.setattr(limits, "MAX_SECONDS", -1)
    with pytest.raises(RequestError, match="seconds"):
        template.apply(conversation(*CHAT))
