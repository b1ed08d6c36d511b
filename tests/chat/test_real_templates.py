"""Tries models' own chat templates. They are not ours to ship: CONTRIBUTING.md says how to get them."""

import json
import os
import re
from functools import cache
from pathlib import Path

import pytest
from support.replies import split
from support.templates import conversation, prompter_with, rendered

from warmlm.chat.formats.calls import GENERIC
from warmlm.chat.messages import Message, Tool, ToolCall
from warmlm.chat.reply import ReplyFormat, Thought

FOLDER = os.environ.get("WARMLM_TEST_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="WARMLM_TEST_TEMPLATES names no folder of templates")

FORMATS = {
    "Apertus-8B-Instruct": "apertus",
    "Apriel-1.6-15b-Thinker-fixed": "apriel",
    "ByteDance-Seed-OSS": "seed_oss",
    "Cohere2MoE": "command_r7b",
    "GLM-4.6": "glm4.5",
    "GLM-4.7-Flash": "glm4.7",
    "GigaChat3.1-10B-A1.8B": "gigachat3.1",
    "HuggingFaceTB-SmolLM3-3B": "generic",
    "IFM-K2-Horizon": "k2_horizon",
    "Kimi-K2-Thinking": "kimi_k2",
    "Kimi-K3": "kimi_k3",
    "LFM2-8B-A1B": "lfm2",
    "LFM2.5-8B-A1B": "lfm2",
    "LFM3": "qwen3_coder",
    "MiniMax-M1": "minimax_m1",
    "MiniMax-M2": "minimax_m2",
    "MiniMax-M3": "minimax_m3",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral_small_3.2",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3_coder",
    "NVIDIA-Nemotron-Nano-v2": "nemotron",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.5-4B": "qwen3_coder",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "deepseek_v3",
    "deepseek-ai-DeepSeek-V3.1": "deepseek_v3.1",
    "deepseek-ai-DeepSeek-V3.2": "deepseek_v3.2",
    "deepseek-ai-DeepSeek-V4": "deepseek_v4",
    "google-gemma-2-2b-it": "generic",
    "google-gemma-4-31B-it": "gemma4",
    "ibm-granite-granite-3.3-2B-Instruct": "granite3",
    "ibm-granite-granite-4.1": "hermes",
    "meetkai-functionary-medium-v3.1": "functionary3.1",
    "meetkai-functionary-medium-v3.2": "functionary3.2",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral_nemo",
    "moonshotai-Kimi-K2": "kimi_k2",
    "muse-glimmer": "muse",
    "openai-gpt-oss-120b": "harmony",
    "openbmb-MiniCPM5-1B": "minicpm5",
    "tencent-Hy3": "hunyuan3",
    "thinkingmachines-Inkling": "inkling",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "upstage-Solar-Open-100B": "solar_open",
}
TEXT = {"type": "string", "description": "Any text"}
PARAMETERS = {"text": TEXT, "version": TEXT, "max-depth": {"type": "integer", "description": "Any number"}}
WRITE = Tool("files.write", "Writes a file", {"type": "object", "properties": PARAMETERS, "required": ["text"]})
ODD = Tool("odd", "", {"type": "object", "properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}})
CALL = ToolCall("a", WRITE.name, {"text": "    if x:\n        y()\n", "version": "3.10", "max-depth": 10**20 + 1})
THINKING = {"enable_thinking": True}


@cache
def prompter_of(name):
    return prompter_with(Path(FOLDER, f"{name}.jinja").read_text())


@pytest.mark.parametrize("name", FORMATS)
def test_the_call_that_a_template_writes_is_read_back_for_every_split(name):
    prompter = prompter_of(name)
    assert prompter.template.call_format.name == FORMATS[name]
    question = ("user", "QUESTION")
    form = prompter.chat(conversation(question, tools=(WRITE,))).reply_format
    turn = (Message("assistant", tool_calls=(CALL,)), Message("tool", "RESULT", tool_call_id="a"))
    text = rendered(prompter, question, *turn, tools=(WRITE,)).partition("QUESTION")[2].partition("RESULT")[0]
    marker = " to=" if form.reasoning and form.reasoning.channels else form.calls.start or '{"name"'
    start = text.rindex(marker, 0, text.index("if x:"))
    # Where the format has no closing marker, the token that ends the turn does.
    text = re.split(r"<\|call\|>|<\|eot(?:_id)?\|>", text[start:])[0]
    form = ReplyFormat(form.reasoning, calls=form.calls, tools=form.tools)
    for cuts in ((), range(len(text))):
        call = split(form, text, cuts)[0]
        assert (call.name, json.dumps(call.arguments, sort_keys=True)) == (
            CALL.name,
            json.dumps(CALL.arguments, sort_keys=True),
        )


@pytest.mark.parametrize("name", FORMATS)
def test_an_agents_history_keeps_the_models_format_and_loses_nothing(name):
    prompter = prompter_of(name)
    calls = (ToolCall("a", WRITE.name, {"text": "FIRST"}), ToolCall("b", WRITE.name, {"text": "SECOND"}))
    text = rendered(
        prompter,
        ("system", "SYSTEM-PROMPT"),
        ("user", "QUESTION"),
        Message("assistant", "I will.", reasoning="It needs two.", tool_calls=calls),
        Message("tool", "ONE-DONE", tool_call_id="a"),
        Message("tool", "TWO-DONE", tool_call_id="b"),
        ("user", "REMINDER"),
        Message("assistant", tool_calls=(ToolCall("c", "odd", {"n": 1}),)),
        Message("tool", "ODD-DONE", tool_call_id="c"),
        tools=(WRITE, ODD),
        variables={"reasoning_effort": "xhigh"},
    )
    wanted = ["SYSTEM-PROMPT", "Writes a file", "QUESTION", "FIRST", "SECOND", "ONE-DONE", "TWO-DONE", "REMINDER"]
    assert [each for each in wanted if each not in text] == []
    assert ("get_time" in text) == (FORMATS[name] in ("generic", "deepseek_v3", "deepseek_v3.1"))
    assert (GENERIC.start + '\n{"name"' in text) == (FORMATS[name] in ("generic", "hermes"))


@pytest.mark.parametrize("name", FORMATS)
def test_effort_none_leaves_no_reasoning_open(name):
    off = conversation(("user", "Hi"), variables={"enable_thinking": False, "reasoning_effort": "none"})
    assert prompter_of(name).chat(off).reply_format.begins_in != "thinking"


@pytest.mark.parametrize(
    "name",
    [
        "ByteDance-Seed-OSS",
        "Cohere2MoE",
        "GLM-4.7-Flash",
        "Kimi-K3",
        "LFM3",
        "MiniMax-M3",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "thinkingmachines-Inkling",
        "upstage-Solar-Open-100B",
    ],
)
def test_reasoning_is_read_back_and_stays_in_the_next_turns_prompt(name):
    prompter = prompter_of(name)
    first = conversation(("user", "Hi"), tools=(WRITE,), variables=THINKING)
    reply = Message("assistant", "Hello.", reasoning="A greeting.")
    prompt = prompter.chat(first)
    before = prompter.vocabulary.decode(prompt.tokens)
    after = rendered(prompter, *first.messages, reply, ("user", "Bye"), tools=(WRITE,), variables=THINKING)
    assert after.startswith(before)
    written = after[len(before) : after.index("Hello.") + len("Hello.")]
    assert split(prompt.reply_format, written, range(len(written))) == [Thought("A greeting."), "Hello."]
    assert prompter.next_turn_prefix(first, reply) is None


def test_mistral_nemo_keeps_its_system_prompt_and_its_prefix_after_a_result():
    prompter = prompter_of("mistralai-Mistral-Nemo-Instruct-2407")
    start = [("system", "SYSTEM-PROMPT"), ("user", "Hi")]
    turn = [Message("assistant", tool_calls=(CALL,)), Message("tool", "Done", tool_call_id="a")]
    assert rendered(prompter, *start, *turn, tools=(WRITE,)).startswith(rendered(prompter, *start, tools=(WRITE,)))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("later", [(), (("assistant", "Done."), ("user", "Thanks."))], ids=["ends", "goes on"])
def test_a_history_that_the_user_did_not_begin_keeps_the_models_format_and_loses_nothing(name, later, caplog):
    exchange = [Message("assistant", tool_calls=(CALL,)), Message("tool", "RESULT", tool_call_id="a")]
    text = rendered(prompter_of(name), ("system", "SYSTEM-PROMPT"), *exchange, *later, tools=(WRITE,))
    assert [each for each in ("SYSTEM-PROMPT", "Writes a file", "if x:", "RESULT") if each not in text] == []
    assert not caplog.records  # no fallback was needed


@pytest.mark.parametrize("name", FORMATS)
def test_text_beside_a_call_does_not_change_how_the_next_reply_is_opened(name):
    def ending(text):
        turn = [Message("assistant", text, tool_calls=(CALL,)), Message("tool", "RESULT", tool_call_id="a")]
        return rendered(prompter_of(name), ("user", "Hi"), *turn, tools=(WRITE,)).partition("RESULT")[2]

    assert ending("I will.") == ending("")
