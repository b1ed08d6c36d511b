"""Chooses which old turns to drop from a chat that is past the context.

A cut changes the prompt right after the system prompt, so all that follows is prefilled again. Cuts are therefore
large, and are made at fixed distances from the start of the chat: the next turns then choose the same cut, and the
server need not remember it.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from warmlm.chat.messages import Conversation, Message, Tool, ToolCall, as_function, system_length
from warmlm.chat.templates.template import Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError

_SAMPLE_LENGTH = 2048  # characters of a message that are tokenised to estimate its size


@dataclass(frozen=True)
class _Overheads:
    """Holds the tokens that a template adds to what a client sends."""

    message: int
    call: int  # with its result
    keeps_reasoning: bool  # of the turns before the last question


class Truncator:
    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._vocabulary = vocabulary
        self._template = template

    def cuts(self, conversation: Conversation, maximum: int) -> list[int]:
        """Returns the indexes of the messages before which to try a cut, about half the free context apart."""
        start = system_length(conversation.messages)
        history = conversation.messages[start:]
        texts = [json.dumps(as_function(tool)) for tool in conversation.tools if not tool.deferred]
        texts += [message.content for message in conversation.messages[:start]]
        room = max(maximum - sum(map(self._estimate, texts)), maximum // 8)
        step = max(1, room // 2)
        questions = _questions(history)
        last_question = questions[-1] if questions else 0
        sizes = [self._size(message, is_past=index < last_question) for index, message in enumerate(history)]
        offsets = [0, *accumulate(sizes)]
        # An agent's loop can be cut too, before any of its exchanges but the first.
        exchanges = [
            index
            for index in range(last_question + 2, len(history))
            if history[index].role == "assistant" and history[index - 1].role != "assistant"
        ]
        possible = [index for index in (*questions, *exchanges) if index > 0]
        first_in_step: dict[int, int] = {}
        for index in possible:
            first_in_step.setdefault(offsets[index] // step, index)
        first_in_step.pop(0, None)
        return [start + index for index in sorted({*first_in_step.values(), *possible[-1:]})]

    def _size(self, message: Message, *, is_past: bool) -> int:
        overheads = self._overheads
        texts = [message.content]
        texts += [call.name + json.dumps(call.arguments, ensure_ascii=False) for call in message.tool_calls]
        if message.reasoning and (overheads.keeps_reasoning or not is_past):
            texts.append(message.reasoning)
        markup = overheads.call * len(message.tool_calls) + (0 if message.role == "tool" else overheads.message)
        return self._estimate("".join(texts)) + markup + sum(len(image.tokens) for image in message.images)

    def _estimate(self, text: str) -> int:
        sample = text[:_SAMPLE_LENGTH]
        return len(self._vocabulary.encode(sample)) * len(text) // len(sample) if sample else 0

    @cached_property
    def _overheads(self) -> _Overheads:
        question = Message("user", "a")
        reply = Message("assistant", "a")
        exchange = (Message("assistant", tool_calls=(ToolCall("1", "f", {}),)), Message("tool", "a", tool_call_id="1"))
        alone = self._length(question)
        one_turn = self._length(question, reply, question)
        message = max(1, (one_turn - alone) // 2)
        with_reasoning = self._length(question, replace(reply, reasoning="a b " * 50), question)
        call = max(1, self._length(question, *exchange) - alone - message)
        return _Overheads(message, call, keeps_reasoning=with_reasoning > one_turn + 40)

    def _length(self, *messages: Message) -> int:
        tool = Tool("f", "f", {"type": "object", "properties": {}})
        try:
            return len(self._vocabulary.encode(self._template.apply(Conversation(messages, tools=(tool,)))))
        except RequestError:
            return 0


def cut_before(conversation: Conversation, index: int) -> Conversation:
    """Drops the messages between the system prompt and `index`. An agent's loop keeps the question that began it."""
    messages = conversation.messages
    begun_by = [] if messages[index].role == "user" else _questions(messages[:index])[-1:]
    kept = (*messages[: system_length(messages)], *(messages[each] for each in begun_by), *messages[index:])
    return replace(conversation, messages=kept)


def _questions(messages: Sequence[Message]) -> list[int]:
    """Returns the indexes of the user messages that begin turns. An agent's reminder after a tool result does not."""
    return [
        index
        for index, message in enumerate(messages)
        if message.role == "user" and (index == 0 or messages[index - 1].role != "tool")
    ]
