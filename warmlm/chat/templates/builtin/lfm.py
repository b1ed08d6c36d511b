"""Writes the prompts of LFM2-24B-A2B and LFM2.5, which share a template."""

from collections.abc import Iterator

from warmlm.chat.messages import Message, ToolCall
from warmlm.chat.templates.builtin.chat import Chat, PromptFormat, as_json, as_text, chatml
from warmlm.json_types import Json

_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})


def _write(chat: Chat) -> Iterator[str]:
    yield "<|startoftext|>"
    tools = f"List of tools: {as_json(chat.tools)}" if chat.tools else ""
    if chat.system or tools:
        yield chatml("system", "\n".join(filter(None, [chat.system, tools])))
    for turn, is_current in chat.turns():
        keeps_reasoning = is_current or bool(chat.variables.get("preserve_thinking"))
        for message in turn:
            text = _reply(message, keeps_reasoning) if message.role == "assistant" else message.content
            yield chatml(message.role, text)
    if chat.opens_reply:
        yield "<|im_start|>assistant\n"


def _reply(reply: Message, keeps_reasoning: bool) -> str:
    text = reply.content
    if keeps_reasoning and reply.reasoning:
        text = f"<think>{reply.reasoning}</think>{text}"
    elif not keeps_reasoning and "</think>" in text:
        text = text.rpartition("</think>")[2].strip()
    calls = ", ".join(map(_call, reply.tool_calls))
    return f"{text}<|tool_call_start|>[{calls}]<|tool_call_end|>" if calls else text


def _call(call: ToolCall) -> str:
    """Unlike `write_calls`, puts strings in single quotes, as these models do."""
    arguments = ", ".join(f"{key}={_argument(value)}" for key, value in call.arguments.items())
    return f"{call.name}({arguments})"


def _argument(value: Json) -> str:
    return f"'{value.translate(_ESCAPES)}'" if isinstance(value, str) else as_text(value)


LFM_2 = PromptFormat(
    _write,
    "preserve_thinking <|startoftext|> <|im_start|> <|im_end|> <think> </think> <|tool_call_start|> <|tool_call_end|>",
)
