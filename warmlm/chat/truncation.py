"""Chooses which old turns to drop from a chat that is past the context.

A cut changes the prompt right after the system prompt, so all that follows is prefilled again. Cuts are therefore
large, and are made at fixed distances from the start of the chat: the next turns then choose the same cut, and the
server need not remember it.
"""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

from warmlm.chat.history import SYSTEM_ROLES
from warmlm.chat.messages import Conversation, Message, as_function
from warmlm.chat.vocabulary import Vocabulary

_SAMPLE_LENGTH = 2048  # characters of a message that are tokenised to estimate its size
_TOKENS_AROUND_MESSAGE = 4
_MAX_ATTEMPTS = 16  # each of which renders the chat


def shorter_versions(conversation: Conversation, vocabulary: Vocabulary, maximum: int) -> Iterator[Conversation]:
    """Yields ever shorter versions of a chat. The last has only the system prompt, a question and one exchange."""
    system = tuple(takewhile(lambda message: message.role in SYSTEM_ROLES, conversation.messages))
    history = conversation.messages[len(system) :]
    definitions = [json.dumps(as_function(tool)) for tool in conversation.tools if not tool.deferred]
    fixed = sum(_estimate(vocabulary, text) for text in [*definitions, *(message.content for message in system)])
    room = max(maximum - fixed, maximum // 8, 2)
    offsets = [0, *accumulate(_size(vocabulary, message) for message in history)]
    cuts = _possible_cuts(history)
    step = room // 2
    first_step = max(1, -(-(offsets[-1] - room) // step))
    chosen = []
    for steps in range(first_step, first_step + _MAX_ATTEMPTS):
        index = bisect_left(cuts, steps * step, key=lambda cut: offsets[cut])
        chosen += cuts[index : index + 1]
    for cut in dict.fromkeys([*chosen, *cuts[-1:]]):
        yield replace(conversation, messages=(*system, *_kept(history, cut)))


def _possible_cuts(history: Sequence[Message]) -> list[int]:
    """A cut is before a question, or before an exchange that follows the last one. It never parts a call and result."""
    questions = [index for index, message in enumerate(history) if _opens_turn(history, index, message)]
    last = questions[-1] if questions else 0
    exchanges = [
        index
        for index in range(last + 2, len(history))
        if history[index].role == "assistant" and history[index - 1].role != "assistant"
    ]
    return [cut for cut in (*questions, *exchanges) if cut > 0]


def _opens_turn(history: Sequence[Message], index: int, message: Message) -> bool:
    """What a user adds right after a result, as agents do with reminders, belongs to that exchange."""
    return message.role == "user" and (index == 0 or history[index - 1].role != "tool")


def _kept(history: Sequence[Message], cut: int) -> Sequence[Message]:
    """An agent's loop that is cut keeps the question that started it."""
    if history[cut].role == "user":
        return history[cut:]
    questions = [message for index, message in enumerate(history[:cut]) if _opens_turn(history, index, message)]
    return [*questions[-1:], *history[cut:]]


def _size(vocabulary: Vocabulary, message: Message) -> int:
    calls = [call.name + json.dumps(call.arguments, ensure_ascii=False) for call in message.tool_calls]
    image_tokens = sum(len(image.tokens) for image in message.images)
    return _estimate(vocabulary, "".join([message.content, *calls])) + image_tokens + _TOKENS_AROUND_MESSAGE


def _estimate(vocabulary: Vocabulary, text: str) -> int:
    sample = text[:_SAMPLE_LENGTH]
    return len(vocabulary.encode(sample)) * len(text) // len(sample) if sample else 0
