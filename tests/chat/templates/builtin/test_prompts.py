"""Tests the built-in templates, with no published template to compare them with."""

import re

import pytest
from support.replies import split
from support.templates import conversation, prompter_with

from warmlm.chat.messages import IMAGE, Message, Tool, ToolCall
from warmlm.chat.prompts.prompter import Prompter
from warmlm.chat.reply import Thought
from warmlm.chat.templates.builtin import FORMATS, builtin_template
from warmlm.errors import RequestError

QUESTION = ("user", "Hi")
ARGUMENTS = {"text": "it's\n  C:\\new", "Force": True, "limit": None, "tags": ["a", {"b": 1.5}]}
TOOL = Tool("write", "Writes", {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})
CALLING = Message("assistant", tool_calls=(ToolCall("a", "write", ARGUMENTS),))
RESULT = Message("tool", "Done", tool_call_id="a")
THINKING = {"enable_thinking": True}
CHATML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
NEVER_THINK = ("qwen3-coder", "qwen3-vl-instruct")


def text_of(name, *messages, **options):
    return builtin_template(name).apply(conversation(*messages, **options))


def prompter_of(name):
    return Prompter(prompter_with().vocabulary, builtin_template(name), 100_000)


def test_an_unknown_name_has_no_template():
    assert builtin_template("cogito") is None


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("gemma4-small", "<bos><|turn>user\nHi<turn|>\n<|turn>model\n"),
        ("gemma4-small", "<bos><|turn>user\nHi<turn|>\n<|turn>model\n"),
        ("gemma4-large", "<bos><|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"),
        ("glm-4.7", "[gMASK]<sop><|user|>Hi<|assistant|><think>"),
        ("lfm2", "<|startoftext|>" + CHATML),
        ("lfm2-thinking", "<|startoftext|>" + CHATML),
        ("ornith", CHATML + "<think>\n"),
        ("qwen3-coder", CHATML),
        ("qwen3-vl-instruct", CHATML),
        ("qwen3-vl-thinking", CHATML + "<think>\n"),
        ("qwen3.5", CHATML + "<think>\n"),
    ],
)
def test_a_question_gets_its_familys_prompt(name, prompt):
    assert text_of(name, QUESTION) == prompt


@pytest.mark.parametrize("name", FORMATS)
def test_a_step_with_a_call_extends_the_prompt_and_is_read_back(name):
    prompter = prompter_of(name)
    first = prompter.chat(conversation(QUESTION, tools=(TOOL,), variables=THINKING))
    step = Message("assistant", "I will.", reasoning="Let me see.", tool_calls=CALLING.tool_calls)
    second = prompter.chat(conversation(QUESTION, step, RESULT, tools=(TOOL,), variables=THINKING))
    assert second.tokens[: len(first.tokens)] == first.tokens
    written = prompter.vocabulary.decode(second.tokens[len(first.tokens) :])
    written = "".join(written.partition(first.reply_format.calls.end)[:2])
    *said, call = split(first.reply_format, written, ())
    assert said == (["I will."] if name in NEVER_THINK else [Thought("Let me see."), "I will."])
    assert (call.name, call.arguments) == ("write", ARGUMENTS)


@pytest.mark.parametrize("name", FORMATS)
def test_thinking_can_be_turned_off(name):
    prompter = prompter_of(name)
    assert prompter.can_think == (name not in NEVER_THINK)
    off = conversation(QUESTION, variables={"enable_thinking": False})
    assert prompter.chat(off).reply_format.begins_in != "thinking"


@pytest.mark.parametrize("name", FORMATS)
def test_the_source_names_every_control_token_so_that_clients_text_is_escaped(name):
    step = Message("assistant", reasoning="Hm.", tool_calls=CALLING.tool_calls)
    text = text_of(name, ("system", "Be brief."), QUESTION, step, RESULT, tools=(TOOL,), variables=THINKING)
    tokens = set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>|</?(?:think|tool_\w+|arg_\w+|bos|sop)>', text))
    assert len(tokens) > 3
    assert tokens <= set(builtin_template(name).source.split())


@pytest.mark.parametrize("name", FORMATS)
def test_an_odd_history_loses_nothing(name, caplog):
    stray = Message("tool", "STRAY", tool_call_id="gone")
    history = [("developer", "FIRST"), CALLING, RESULT, ("system", "LATE"), ("assistant", "REPLY"), stray]
    text = text_of(name, *history, tools=(TOOL,))
    assert re.search("FIRST.*Force.*Done.*LATE.*REPLY.*STRAY", text, re.DOTALL)
    assert not caplog.records  # no fallback was needed


@pytest.mark.parametrize("name", FORMATS)
def test_an_image_is_refused(name):
    with pytest.raises(RequestError, match="only text"):
        text_of(name, ("user", IMAGE))


def test_gemma_goes_on_with_its_turn_after_a_result():
    step = Message("assistant", "I will.", reasoning="Hm.", tool_calls=(ToolCall("a", "f", {"B": None, "a": 1}),))
    assert text_of("gemma4-large", QUESTION, step, RESULT, variables=THINKING) == (
        "<bos><|turn>system\n<|think|>\n<turn|>\n<|turn>user\nHi<turn|>\n"
        "<|turn>model\n<|channel>thought\nHm.\n<channel|>I will.<|tool_call>call:f{a:1,B:null}<tool_call|>"
        '<|tool_response>response:f{value:<|"|>Done<|"|>}<tool_response|><|channel>thought\n'
    )


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": ["string", "null"]}, "{type:['STRING','NULL']}"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "{anyOf:[{'type':'integer'},{'type':'null'}]}"),
        ({"$ref": "#/$defs/Id"}, "{$ref:'#/$defs/Id'}"),
        ({"type": "object", "additionalProperties": True}, "{properties:{},type:'OBJECT'}"),
        (True, "{}"),
    ],
)
def test_gemma_is_shown_unions_and_references(schema, shown):
    tool = Tool("f", "Does", {"properties": {"type": schema}, "$defs": {"Id": {"type": "integer"}}})
    text = text_of("gemma4-small", QUESTION, tools=(tool,)).replace('<|"|>', "'")
    assert "parameters:{$defs:{Id:{type:'INTEGER'}},properties:{type:" + shown + "}}}<tool|>" in text


def test_lfm_escapes_strings_and_writes_lists_as_json():
    call = r"""[write(text='it\'s\n  C:\\new', Force=True, limit=None, tags=["a", {"b": 1.5}])]"""
    assert call in text_of("lfm2", QUESTION, CALLING, RESULT)


@pytest.mark.parametrize(("name", "constant"), [("qwen3.5", "True"), ("qwen3-coder", "True")])
def test_qwen_writes_constants_as_its_generation_does(name, constant):
    assert f"<parameter=Force>\n{constant}\n" in text_of(name, QUESTION, CALLING, RESULT)


@pytest.mark.parametrize(("name", "is_kept"), [("qwen3.5", False), ("ornith", True)])
def test_qwen_keeps_the_reasoning_of_earlier_turns_if_it_was_trained_so(name, is_kept):
    text = text_of(name, QUESTION, Message("assistant", "Hello.", reasoning="Hm."), QUESTION)
    assert ("<think>\nHm.\n</think>\n\nHello." in text) == is_kept
