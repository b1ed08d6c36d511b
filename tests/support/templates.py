"""Small templates of our own, and prompters that need no model."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from warmlm.chat.messages import Conversation, Message
from warmlm.chat.prompts.prompter import Prompter
from warmlm.chat.templates.template import Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.models.checkpoint.tokenizer.convert import from_backend

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def prompter_with(template=CHATML, special=(), context=100_000):
    """Returns a prompter with a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(each) for each in ("<|im_start|>", "<|im_end|>", *special)])
    vocabulary = Vocabulary(from_backend(backend, {}), [backend.token_to_id("<|im_end|>")])
    return Prompter(vocabulary, Template.from_jinja(template, {"bos_token": "<s>", "eos_token": "</s>"}), context)


def conversation(*messages, **options):
    """Each message is a `Message`, or a role and a text."""
    return Conversation(tuple(each if isinstance(each, Message) else Message(*each) for each in messages), **options)


def rendered(prompter, *messages, **options):
    return prompter.vocabulary.decode(prompter.chat(conversation(*messages, **options)).tokens)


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
    "hermes": _with_calls('<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _ARGUMENTS + "}\n</tool_call>"),
    "mistral": _with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS),
    "llama3": _with_calls('{"name": "{{ f.name }}", "parameters": ' + _ARGUMENTS + "}", "<|start_header_id|>"),
    "deepseek_v3.1": _with_calls(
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
