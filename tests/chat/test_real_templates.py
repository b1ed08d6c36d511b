"""Models' own chat templates, with a scripted model. They are not ours to ship: see docs/development.md."""

import json
import os
from pathlib import Path

import jsonschema
import pytest
from support.servers import in_process, joined, user
from support.templates import FORECAST

from warmlm.chat.messages import Conversation, Message, Tool, ToolCall

FOLDER = os.environ.get("WARMLM_TEST_TEMPLATES")
FORMATS = {
    "Qwen-Qwen2.5-7B-Instruct": "json",
    "Qwen-Qwen3-0.6B": "json",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.5-4B": "qwen3_coder",
    "GLM-4.7-Flash": "glm47",
    "MiniMax-M2": "minimax_m2",
    "moonshotai-Kimi-K2": "kimi_k2",
    "LFM2.5-8B-A1B": "pythonic",
    "google-gemma-4-31B-it": "gemma4",
    "ibm-granite-granite-4.0": "json",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3_coder",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "json",
    "meta-llama-Llama-3.3-70B-Instruct": "llama3",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "openai-gpt-oss-120b": "harmony",
    "openbmb-MiniCPM5-1B": "minicpm5",
    "deepseek-ai-DeepSeek-V3.1": "described",
    "google-gemma-2-2b-it": "described",
    "microsoft-Phi-3.5-mini-instruct": "described",
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather", "parameters": FORECAST}}]
ARGUMENTS = {"city": "Oslo", "days": 3}


def written_call(prompter):
    """What the model was trained to write: the template's own rendering of a call."""
    calls, call = (
        prompter.template.call_format,
        Message("assistant", tool_calls=(ToolCall("a", "forecast", ARGUMENTS),)),
    )
    text = prompter.template.render(
        Conversation((Message("user", "Hi"), call), tools=(Tool("forecast", "", FORECAST),)),
        calls,
        generation_prompt=False,
    )
    middle = text.rindex("Oslo")
    start = text.rindex(" to=" if calls.name == "harmony" else calls.start or '{"name"', 0, middle)
    return text[start : text.index(calls.end, middle) + len(calls.end) if calls.end else text.rindex("}") + 1]


@pytest.mark.skipif(not FOLDER, reason="WARMLM_TEST_TEMPLATES names no folder of templates")
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_round_trips_leaks_nothing_and_keeps_the_prefix(tiny, script, name):
    with in_process(
        tiny(
            template="{% set bos_token = '' %}" + Path(FOLDER, f"{name}.jinja").read_text(),
            max_position_embeddings=16384,
        )
    ) as client:
        prompter = client.served.prompter
        assert prompter.template.call_format.name == FORMATS[name]
        prompt = prompter.chat(Conversation((Message("user", "Hi"),), tools=(Tool("forecast", "Weather", FORECAST),)))
        thinking = prompt.reply_format.end_of_thinking * (prompt.reply_format.begins_in == "thinking")
        script.say(client.served, *thinking, *written_call(prompter))  # a token for each character
        choice = client.chat(tools=TOOLS)["choices"][0]
        (call,) = choice["message"]["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("forecast", ARGUMENTS)
        assert (choice["finish_reason"], choice["message"]["content"], joined(client.chunks(tools=TOOLS))) == (
            "tool_calls",
            None,
            "",
        )

        history = [user("Hi"), choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "Snow"}]
        assert (
            client.post("/tokenize", messages=history, tools=TOOLS)["tokens"][: prompt.checkpoints[-1]]
            == prompt.tokens[: prompt.checkpoints[-1]]
        )

        script.say(client.served, thinking, prompt.reply_format.calls.start, end="")
        forced = client.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)["choices"][0]
        jsonschema.validate(json.loads(forced["message"]["tool_calls"][0]["function"]["arguments"]), FORECAST)
