"""Writes the prompts of GLM-4.7."""

from collections.abc import Iterator

from warmlm.chat.templates.builtin.chat import (
    Chat,
    PromptFormat,
    as_json,
    calls_in,
    tool_instructions,
    with_reasoning_apart,
)


def _write(chat: Chat) -> Iterator[str]:
    yield "[gMASK]<sop>"
    if chat.tools:
        yield "<|system|>\n" + tool_instructions(map(as_json, chat.tools), "glm4.7")
    if chat.system is not None:
        yield "<|system|>" + chat.system
    for turn, is_current in chat.turns():
        message = turn[0]
        if message.role == "tool":
            yield "<|observation|>"
            yield from (f"<tool_response>{result.content}</tool_response>" for result in turn)
        elif message.role == "assistant":
            reply = with_reasoning_apart(message)
            is_kept = is_current or not chat.variables.get("clear_thinking", True)
            reasoning = "<think>" + reply.reasoning.strip() if reply.reasoning and is_kept else ""
            yield f"<|assistant|>{reasoning}</think>{reply.content.strip()}{calls_in('glm4.7', reply.tool_calls)}"
        else:
            yield f"<|{message.role}|>{message.content}"
    if chat.opens_reply:
        yield "<|assistant|>" + ("<think>" if chat.variables.get("enable_thinking", True) else "</think>")


GLM_4_7 = PromptFormat(
    _write,
    "enable_thinking clear_thinking [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> "
    "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <tool_response> </tool_response>",
)
