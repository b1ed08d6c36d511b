"""Compares the built-in templates with the published ones, on random conversations.

The published ones are not ours to ship: CONTRIBUTING.md says how to get them.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from warmlm.chat.formats.reasoning import reasoning_formats
from warmlm.chat.messages import Conversation, Message, Tool, ToolCall
from warmlm.chat.prompts.history import stable
from warmlm.chat.templates.builtin import builtin_template
from warmlm.chat.templates.template import Template

FOLDER = os.environ.get("WARMLM_TEST_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="WARMLM_TEST_TEMPLATES names no folder of templates")

TEXTS = ["Hello", " Blank around it \n", "\nTwo\n\nlines", 'Größe "5" <b> $name {x}', "C:\\it's", ""]
KEYS = ["city", "Days", "max-depth", "name", "größe"]
SCALARS = [0, -3, 2.5, 1e20, True, False, None, *TEXTS]
ODD_SCHEMAS = [
    {},
    True,
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"$ref": "#/$defs/Place"},
    {"type": "object", "additionalProperties": {"type": "string"}},
    {"type": "array", "items": True},
]


class Conversations:
    """Makes random conversations, with none of the features in `without`."""

    def __init__(self, seed, without=()):
        self.random = Random(seed)
        self.without = without

    def has(self, feature, chance=0.3):
        return feature not in self.without and self.random.random() < chance

    def keys(self):
        return self.random.sample(KEYS, self.random.randrange(4))

    def text(self):
        return self.random.choice(TEXTS)

    def value(self, depth=2):
        if depth and self.has("lists", 0.2):
            return [self.value(depth - 1) for _ in self.keys()]
        if depth and self.has("objects", 0.2):
            return {key: self.value(depth - 1) for key in self.keys()}
        value = self.random.choice(SCALARS)
        is_escaped = isinstance(value, str) and re.search(r"['\\\n]", value)
        is_left_out = (value is None and "null" in self.without) or (is_escaped and "escapes" in self.without)
        return "plain" if is_left_out else value

    def schema(self, depth, kind=None):
        if not kind and self.has("odd schemas"):
            return self.random.choice(ODD_SCHEMAS)
        kind = kind or self.random.choice(["string", "integer", "boolean", *(["array", "object"] if depth else [])])
        optional = {"description": self.text(), "nullable": True, "default": self.value(), "enum": [self.value(), "b"]}
        schema = {"type": kind, **{key: value for key, value in optional.items() if self.has(key)}}
        if kind == "array":
            schema["items"] = self.schema(depth - 1)
        if kind == "object":
            keys = self.keys()
            schema.update(properties={key: self.schema(depth - 1) for key in keys}, required=keys[1:])
        return schema

    def reply(self, calls=()):
        text = self.text() if not calls or self.has("text beside calls") else ""
        if not calls and self.has("inline reasoning", 0.15):
            return Message("assistant", f"<think>\n{self.text()}\n</think>\n\n{text}")
        return Message("assistant", text, reasoning=self.text() if self.has("reasoning") else None, tool_calls=calls)

    def exchange(self):
        arguments = [{key: self.value() for key in self.keys()} for _ in range(self.random.randint(1, 3))]
        calls = tuple(ToolCall(f"id{index}", f"tool{index}", each) for index, each in enumerate(arguments))
        return [self.reply(calls), *(Message("tool", self.text(), tool_call_id=call.id) for call in calls)]

    def messages(self):
        messages = []
        for _ in range(self.random.randint(1, 3)):
            messages.append(Message("user", self.text()))
            for _ in range(self.random.randrange(3)):
                messages += self.exchange()
            messages.append(self.reply())
        if self.has("odd order"):
            del messages[self.random.randrange(len(messages))]
            role = self.random.choice(["system", "developer", "user", "assistant", "tool"])
            messages.insert(self.random.randint(1, len(messages)), Message(role, self.text()))
        if self.has("system", 0.5):
            messages.insert(0, Message(self.random.choice(["system", "developer"]), self.text() + "Be brief. "))
        return messages

    def next(self):
        messages = self.messages()
        continues = messages[-1].role == "assistant" and not messages[-1].tool_calls and self.has("continuing", 0.2)
        if not continues and len(messages) > 2:
            messages.pop()
        options = {"enable_thinking": [True, False], "reasoning_effort": ["low", "medium", "high", "none"]}
        options.update(preserve_thinking=[True, False], clear_thinking=[True, False])
        variables = {name: self.random.choice(values) for name, values in options.items() if self.has(name, 0.5)}
        if messages[-1].role == "tool" and "thinking after results" in self.without:
            variables.pop("enable_thinking", None)
        tools = [Tool(f"tool{index}", self.text(), self.schema(3, "object")) for index, _ in enumerate(self.keys())]
        return stable(Conversation(tuple(messages), variables, tuple(tools), continues=continues))


def facts_of(template):
    """Returns all that is probed of a template, but its own text and code, and a fault of Gemma's that ours lacks."""
    traits = template.traits
    convention = replace(traits.convention, render=None)
    return replace(traits, sample="", convention=convention, takes_text_beside_calls=True), reasoning_formats(
        traits.sample, ()
    )


# By name: the published template, its BOS token, and the features in which the copy that we fetch differs, because
# it is another revision or a relative's, or has a fault that we mend.
PUBLISHED = {
    "gemma4-large": (
        "google-gemma-4-31B-it",
        "<bos>",
        ("odd schemas", "odd order", "null", "text beside calls", "reasoning", "thinking after results"),
    ),
    "glm-4.7": ("GLM-4.7-Flash", "", ()),
    "lfm2-thinking": ("LFM2.5-8B-A1B", "<|startoftext|>", ("lists", "escapes")),
    "qwen3-coder": ("Qwen3-Coder", "", ()),
    "qwen3-vl-instruct": ("Qwen-Qwen2.5-7B-Instruct", "", ()),
    "qwen3-vl-thinking": ("Qwen-Qwen3-0.6B", "", ("enable_thinking", "odd order")),
    "qwen3.5": ("Qwen3.5-4B", "", ("odd order",)),
}
# The prose around a list of tools is each author's own. The list itself is compared.
PROSE = r"(?s)(?:You are Qwen[^<]*?)?# Tools.*?(?=<tools>\n)"
PROSE += r"|(?<=\n</tools>).*?</tool_call>(?:\n\n<IMPORTANT>.*?</IMPORTANT>)?(?=<\||\n\n|\Z)"
# By name: a pattern for the text in which that copy differs.
IGNORED = {
    "qwen3-vl-instruct": r"<\|im_start\|>system\n(?:You are Qwen.*?assistant\.(?:\n\n|<\|im_end\|>\n))?",
    "qwen3-vl-thinking": r"<think>\n\Z",
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_prompts_and_traits_are_those_of_the_published_template(name):
    file, bos, without = PUBLISHED[name]
    published = Template.from_jinja(Path(FOLDER, f"{file}.jinja").read_text(), {"bos_token": bos})
    ours = builtin_template(name)
    assert facts_of(ours) == facts_of(published)
    conversations = Conversations(0, without)
    for _ in range(100):
        chat = conversations.next()
        texts = [re.sub(PROSE, "", each.prompt_for(chat).text) for each in (ours, published)]
        got, wanted = (re.sub(IGNORED.get(name, ""), "", text) for text in texts)
        assert got == wanted, chat
