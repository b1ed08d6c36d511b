"""Lists the tool-call formats."""

from dataclasses import replace

from warmlm.chat.formats.description import CallFormat, KeywordArguments, ObjectArguments, TaggedArguments
from warmlm.chat.formats.values import JSON_TYPES

_JSON_CALL = '{"name": "$name", "arguments": $arguments}'

HERMES = CallFormat("hermes", "<tool_call>\n$calls\n</tool_call>", _JSON_CALL, between_blocks="\n")
# A model whose template knows nothing of tools is taught this format in its system prompt.
GENERIC = replace(HERMES, name="generic")

HARMONY = CallFormat(
    "harmony",
    "<|channel|>commentary to=functions.$calls",
    "$name <|constrain|>json<|message|>$arguments",
    between_blocks="<|end|><|start|>assistant",
)

ATEM = CallFormat(
    "atem",
    "<atem:function_calls>\n$calls\n</atem:function_calls>",
    '<atem:invoke name="$name">\n$arguments</atem:invoke>',
    TaggedArguments('<atem:parameter name="$key">$value</atem:parameter>\n'),
    separator="\n",
)
# Muse addresses a message to the tool, and writes a block inside it.
MUSE = replace(
    ATEM,
    name="muse",
    block=" to=$calls",
    call="$name<|message|>" + ATEM.block.replace("$calls", ATEM.call),
    separator=None,
    between_blocks="<|eom|><|start|>assistant",
)

_MISTRAL_CALLS = ("$name[ARGS]$arguments", "$name[CALL_ID]$id[ARGS]$arguments", "$name$arguments")
_MISTRAL = CallFormat(
    "mistral", "[TOOL_CALLS]$calls", _MISTRAL_CALLS[0], variants=_MISTRAL_CALLS, call_id="{index:09d}"
)

_DEEPSEEK_CALLS = (
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
)
_DEEPSEEK = CallFormat(
    "deepseek_v3.1",
    "<｜tool▁calls▁begin｜>$calls<｜tool▁calls▁end｜>",
    _DEEPSEEK_CALLS[1],
    separator="",
    variants=_DEEPSEEK_CALLS,
)
_DSML = CallFormat(
    "deepseek_v3.2",
    "<｜DSML｜function_calls>\n$calls\n</｜DSML｜function_calls>",
    '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
    TaggedArguments(
        '<｜DSML｜parameter name="$key" string="$type">$value</｜DSML｜parameter>\n',
        types={kind: "true" if kind == "string" else "false" for kind in JSON_TYPES},
    ),
    separator="\n",
)

_QWEN3_CODER = CallFormat(
    "qwen3_coder",
    "<tool_call>\n$calls\n</tool_call>",
    "<function=$name>\n$arguments</function>",
    TaggedArguments("<parameter=$key>\n$value\n</parameter>\n"),
    between_blocks="\n",
)

_GLM = CallFormat(
    "glm4.5",
    "<tool_call>$calls</tool_call>",
    "$name\n$arguments",
    TaggedArguments("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    between_blocks="\n",
)

_GEMMA = CallFormat(
    "gemma4", "<|tool_call>$calls<tool_call|>", "call:$name$arguments", ObjectArguments('<|"|>', (",", ":"))
)

_FUNCTIONARY = CallFormat("functionary3.1", "<function=$calls</function>", "$name>$arguments")

_MINIMAX = "]<]minimax[>["  # one token, which MiniMax M3 writes before each tag

_COHERE_CALL = '{"tool_call_id": "$index", "tool_name": "$name", "parameters": $arguments}'
_COMMAND_R = CallFormat(
    "command_r",
    "Action:\n```json\n[\n    $calls\n]```",
    '{"tool_name": "$name", "parameters": $arguments}',
    separator=",\n    ",
)

# The formats of replies with channels are not here: their reasoning formats name them.
CALL_FORMATS = (
    HERMES,
    ATEM,
    _QWEN3_CODER,
    replace(
        _QWEN3_CODER,
        name="seed_oss",
        block="<seed:tool_call>\n$calls\n</seed:tool_call>",
        arguments=TaggedArguments("<parameter=$key>$value</parameter>\n"),
    ),
    _GLM,
    replace(
        _GLM,
        name="glm4.7",
        call="$name$arguments",
        arguments=TaggedArguments("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
        between_blocks="",
    ),
    replace(
        _GLM,
        name="longcat",
        block="<longcat_tool_call>$calls</longcat_tool_call>",
        arguments=TaggedArguments(
            "<longcat_arg_key>$key</longcat_arg_key>\n<longcat_arg_value>$value</longcat_arg_value>\n"
        ),
    ),
    CallFormat(
        "k2_horizon",
        "<ifm|tool_calls>\n$calls\n</ifm|tool_calls>",
        "<ifm|tool_call>$name\n$arguments</ifm|tool_call>",
        TaggedArguments("<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>$value</ifm|arg_value>\n"),
        separator="\n",
    ),
    CallFormat(
        "hunyuan3",
        "<tool_calls:opensource>\n$calls\n</tool_calls:opensource>",
        "<tool_call:opensource>$name<tool_sep:opensource>\n$arguments</tool_call:opensource>",
        TaggedArguments(
            "<arg_key:opensource>$key</arg_key:opensource>\n<arg_value:opensource>$value</arg_value:opensource>\n"
        ),
        separator="\n",
        ignored=("<｜hy_eos:opensource｜>",),
    ),
    _MISTRAL,
    replace(_MISTRAL, name="mistral_small_3.2", call=_MISTRAL_CALLS[1]),
    replace(_MISTRAL, name="mistral_nemo", block="[TOOL_CALLS][$calls]", call=_JSON_CALL, separator=", "),
    replace(_DEEPSEEK, name="deepseek_v3", call=_DEEPSEEK_CALLS[0], separator="\n"),
    _DEEPSEEK,
    _DSML,
    replace(_DSML, name="deepseek_v4", block="<｜DSML｜tool_calls>\n$calls\n</｜DSML｜tool_calls>"),
    CallFormat(
        "kimi_k2",
        "<|tool_calls_section_begin|>$calls<|tool_calls_section_end|>",
        "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        separator="",
        variants=(
            "<|tool_call_begin|>$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
            "<|tool_call_begin|>functions.$name<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        ),
        call_id="functions.{name}:{index}",
    ),
    CallFormat(
        "kimi_k3",
        "<|open|>tools<|sep|>$calls<|close|>tools<|sep|>",
        '<|open|>call tool="$name" index="$index"<|sep|>$arguments<|close|>call<|sep|>',
        TaggedArguments(
            '<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
            types={kind: kind for kind in JSON_TYPES},
        ),
        separator="",
        first_index=1,
    ),
    CallFormat("minimax_m1", "<tool_calls>\n$calls\n</tool_calls>", _JSON_CALL, separator="\n"),
    CallFormat(
        "minimax_m2",
        "<minimax:tool_call>\n$calls\n</minimax:tool_call>",
        '<invoke name="$name">\n$arguments</invoke>',
        TaggedArguments('<parameter name="$key">$value</parameter>\n'),
        separator="\n",
    ),
    CallFormat(
        "minimax_m3",
        f"{_MINIMAX}<tool_call>\n$calls\n{_MINIMAX}</tool_call>",
        f'{_MINIMAX}<invoke name="$name">$arguments{_MINIMAX}</invoke>',
        TaggedArguments(f"{_MINIMAX}<$key>$value{_MINIMAX}</$key>", item="item"),
        separator="\n",
    ),
    CallFormat(
        "minicpm5",
        '<function name="$calls</function>',
        '$name">$arguments',
        TaggedArguments('<param name="$key">$value</param>', verbatim=("<![CDATA[", "]]>")),
        between_blocks="\n",
    ),
    _GEMMA,
    replace(
        _GEMMA,
        name="function_gemma",
        block="<start_function_call>$calls<end_function_call>",
        arguments=ObjectArguments("<escape>", (",", ":")),
    ),
    CallFormat(
        "lfm2",
        "<|tool_call_start|>[$calls]<|tool_call_end|>",
        "$name($arguments)",
        KeywordArguments(),
        separator=", ",
        hints=("List of tools: ",),
    ),
    CallFormat("nemotron", "<TOOLCALL>[$calls]</TOOLCALL>", _JSON_CALL, separator=", "),
    CallFormat("apriel", "<tool_calls>[$calls]</tool_calls>", _JSON_CALL, separator=", "),
    CallFormat("apertus", "<|tools_prefix|>[$calls]<|tools_suffix|>", '{"$name": $arguments}', separator=", "),
    CallFormat("granite3", "<|tool_call|>[$calls]", _JSON_CALL, separator=", "),
    CallFormat(
        "phi4_mini", "<|tool_call|>[$calls]<|/tool_call|>", _JSON_CALL, separator=", ", hints=("<|/tool_call|>",)
    ),
    CallFormat("nemotron_mini", "<toolcall> $calls </toolcall>", _JSON_CALL, between_blocks=" "),
    CallFormat("firefunction", "functools[$calls]", _JSON_CALL, separator=", "),
    CallFormat("command_r7b", "<|START_ACTION|>[\n    $calls\n]<|END_ACTION|>", _COHERE_CALL, separator=",\n    "),
    _COMMAND_R,
    replace(_COMMAND_R, name="aya", block="Action: ```json\n[\n    $calls\n]```"),
    CallFormat(
        "solar_open",
        "<|tool_calls|>$calls",
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>",
        separator="",
        ignored=("<|calls|>",),
    ),
    CallFormat(
        "inkling",
        "<|message_model|>$calls<|end_message|>",
        '$name<|content_invoke_tool_json|>{"name":"$name","args":$arguments}',
        ObjectArguments(separators=(",", ":")),
    ),
    CallFormat("gigachat3", "<|message_sep|>\n\nfunction call<|role_sep|>\n$calls", _JSON_CALL),
    CallFormat("gigachat3.1", "<|function_call|>$calls", _JSON_CALL),
    _FUNCTIONARY,
    CallFormat("functionary3.2", ">>>$calls", "$name\n$arguments", ignored=(">>>all\n",)),
    CallFormat("llama3", "$calls", '{"name": "$name", "parameters": $arguments}'),
)

# What models write in place of their own format, since their training data had these too.
BORROWED_FORMATS = (
    HERMES,  # Granite 3
    _QWEN3_CODER,
    _FUNCTIONARY,  # Llama 3
    replace(HERMES, name="function_call", block="<function_call>$calls</function_call>"),  # Granite 3, Qwen2.5-Coder
    replace(HERMES, name="tools", block="<tools>$calls</tools>"),  # Qwen2.5-Coder
)
PYTHON_LIST = CallFormat("python", "[$calls]", "$name($arguments)", KeywordArguments(), separator=", ")  # Llama 3.2
