from itertools import pairwise

import pytest
from support.templates import TEMPLATES, conversation, prompter_with

from warmlm.chat.messages import Message, Tool, ToolCall
from warmlm.errors import ContextOverflow

SYSTEM = ("system", "You tend a pantry.")
TOOLS = (Tool("count", "", {}),)


@pytest.fixture(scope="module")
def prompter():
    return prompter_with(TEMPLATES["hermes"], context=2000)


def chat_turn(index):
    return [("assistant", f"Answer {index}. " * 3), ("user", f"Question {index}. " * 3)]


def agent_step(index):
    calls = (ToolCall(f"a{index}", "count", {}), ToolCall(f"b{index}", "count", {}))
    return [Message("assistant", tool_calls=calls), *(Message("tool", f"{index}", tool_call_id=c.id) for c in calls)]


@pytest.mark.parametrize("step", [chat_turn, agent_step])
def test_a_growing_chat_is_cut_seldom_and_keeps_its_prefix_between_cuts(prompter, step):
    messages = [SYSTEM, ("user", "The task.")]
    prompts = []
    for index in range(40):
        messages += step(index)
        prompts.append(prompter.chat(conversation(*messages, tools=TOOLS, truncate=True)))
        text = prompter.vocabulary.decode(prompts[-1].tokens)
        assert f"{SYSTEM[1]}<|im_end|><|im_start|>user\n" in text
        assert text.count("<tool_call>") == text.count("<|im_start|>tool\n")
        assert ("The task." in text) == (step is agent_step or not prompts[-1].dropped_messages)
    cuts = 0
    for earlier, later in pairwise(prompts):
        cuts += later.dropped_messages != earlier.dropped_messages
        is_warm = later.tokens[: len(earlier.tokens)] == earlier.tokens
        assert is_warm == (later.dropped_messages == earlier.dropped_messages)
    assert 2 <= cuts <= 12
    assert max(len(prompt.tokens) for prompt in prompts if prompt.dropped_messages) <= 1750


def test_a_chat_is_cut_only_with_leave_and_never_inside_its_last_turn(prompter):
    long_chat = [SYSTEM, ("user", "x" * 50_000), ("assistant", "Yes."), ("user", "And?")]
    with pytest.raises(ContextOverflow):
        prompter.chat(conversation(*long_chat))
    assert prompter.chat(conversation(*long_chat, truncate=True)).dropped_messages == 2
    with pytest.raises(ContextOverflow):
        prompter.chat(conversation(*long_chat, ("assistant", "No."), ("user", "x" * 3000), truncate=True))


def test_a_long_text_keeps_its_end_and_the_same_cut_as_it_grows(prompter):
    text = "".join(f"{index} " for index in range(1000))
    prompt = prompter.text(text, truncate=True)
    assert prompter.vocabulary.decode(prompt.tokens) == text[prompt.dropped_tokens :] != text
    assert prompter.text(text + "more", truncate=True).dropped_tokens == prompt.dropped_tokens
    assert prompter.text("short", truncate=True).dropped_tokens == 0
