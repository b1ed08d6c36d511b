"""Valid requests, from which the fuzzer starts."""

import json

from support.pictures import data_url, saved, sign
from support.servers import user

_PICTURE = data_url(saved(sign("red", "", (8, 8))))
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"enum": ["a"]}}, "required": ["n"]}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "logit_bias": {"5": 1}, "stop": ["x"]}
_TEXT = {"type": "text", "text": "a"}
_DOCUMENT = {"type": "document", "title": "t", "source": {"type": "content", "content": [_TEXT]}}


def lines_of(*messages):
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


REQUESTS = [
    {
        "route": "chat",
        "messages": [
            {"role": "system", "content": "a"},
            user([{"type": "text", "text": "b"}, {"type": "image_url", "image_url": {"url": _PICTURE}}]),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": "required",
    },
    {"route": "chat", "messages": [user("a")], "logprobs": True, "top_logprobs": 2, "n": 2, **_SAMPLING},
    {
        "route": "chat",
        "messages": [user("a"), {"role": "assistant", "content": "{"}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
    },
    {"route": "completions", "prompt": ["a", [1, 2]], "echo": True, "logprobs": 1, **_SAMPLING},
    {
        "route": "responses",
        "instructions": "a",
        "input": [
            user([{"type": "input_text", "text": "b"}]),
            {"type": "reasoning", "summary": [{"text": "c"}]},
            {"type": "function_call", "name": "f", "call_id": "1", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "d"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}],
        "text": {"format": {"type": "json_schema", "schema": _SCHEMA}},
        "metadata": {"a": "b"},
    },
    {
        "route": "messages",
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            user([{"type": "image", "source": {"type": "base64", "data": _PICTURE}}]),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            user([{"type": "tool_result", "tool_use_id": "1", "content": "b"}]),
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    {"route": "count_tokens", "messages": [user("a")]},
    {"route": "embeddings", "input": ["a", "b"], "dimensions": 8, "encoding_format": "base64"},
    {"route": "tokenize", "prompt": "a"},
    {"route": "detokenize", "tokens": [1, 2]},
    {
        "route": "messages",
        "messages": [
            user([_DOCUMENT, {"type": "search_result", "source": "s", "title": "t", "content": [_TEXT]}]),
            {
                "role": "system",
                "clear_at": "never",
                "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "warmlm:YQ=="},
                    {"type": "web_search_tool_result", "content": [{"url": "u"}]},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            user(
                [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "f"}]}]
            ),
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA, "defer_loading": True, "input_examples": [{"n": 1}]}],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "thread": {"type": "create"},
        "context_management": {
            "edits": [
                {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}},
                {
                    "type": "clear_tool_uses_20250919",
                    "trigger": {"type": "input_tokens", "value": 1},
                    "keep": {"value": 0},
                },
            ]
        },
    },
    {
        "route": "messages",
        "messages": [user("a")],
        "tools": [{"type": "bash_20250124", "name": "bash"}],
        "max_tokens": 0,
    },
    {
        "route": "responses",
        "input": [
            user([{"type": "input_file", "filename": "a.txt", "file_data": "YQ=="}]),
            {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a", "outcome": {"exit_code": 0}}]},
            {"type": "tool_search_output", "call_id": "2", "tools": [{"type": "function", "name": "f"}]},
            {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "f"}]}},
        ],
        "tools": [{"type": "shell"}, {"type": "tool_search", "execution": "client"}],
        "include": ["reasoning.encrypted_content"],
        "truncation": "auto",
    },
    {"route": "completions", "prompt": "a", "suffix": "b", "n_predict": 1, "repeat_last_n": 2},
    {"route": "infill", "input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}], "n_indent": 1},
    {"route": "embeddings", "input": [[101, 1037, 102], [1037]], "truncate": True},
    {"route": "rerank", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "max_tokens_per_doc": 2},
]

BRIDGE_CALLS = (
    lines_of(
        {"id": 1, "method": "generate", "params": {"prompt": "a", "max_kv_size": 9, **_SAMPLING}},
        {"id": 2, "method": "cancel", "params": {"request_id": 1}},
    ),
    lines_of({"id": "a", "method": "generate", "params": {"prompt": "<image>", "image": [_PICTURE]}}),
    lines_of({"id": 3, "method": "apply_chat_template", "params": {"messages": [user([{"type": "image"}])]}}),
    lines_of({"method": "tokenize", "params": {"text": "a"}}, {"method": "detokenize", "params": {"tokens": [1]}}),
    lines_of({"id": 4, "method": "load", "params": {"model": "a", "vlm": "auto", "adapter_path": "~a/b"}}),
    lines_of({"id": 5, "method": "configure_cache", "params": {"cache_dir": "a", "max_entries": 1}}),
    lines_of({"id": 6, "method": "get_info"}, {"id": 7, "method": "health"}),
    lines_of(
        {
            "method": "apply_chat_template",
            "params": {"messages": [user("a")], "chat_template": "{{ messages }}", "tokenize": True},
        }
    ),
)
