"""Small templates of our own, one for each way of writing a tool call that warmlm reads itself."""


def _with_calls(call, prefix=""):
    return (
        prefix + "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for each in m.tool_calls or [] %}{% set f = each.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


_ARGUMENTS = "{{ f.arguments | tojson }}"
# By the name of the format that each should be recognised as.
TEMPLATES = {
    "json": _with_calls('<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _ARGUMENTS + "}\n</tool_call>"),
    "mistral": _with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS),
    "llama3": _with_calls('{"name": "{{ f.name }}", "parameters": ' + _ARGUMENTS + "}", "<|start_header_id|>"),
    "deepseek": _with_calls(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>"
        + _ARGUMENTS
        + "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "qwen3_coder": _with_calls(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "harmony": _with_calls("<|channel|>commentary to=functions.{{ f.name }}<|message|>" + _ARGUMENTS),
}
SPECIAL = ("[TOOL_CALLS]", "[ARGS]", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>")

FORECAST = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "forecast", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>'
