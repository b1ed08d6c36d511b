"""A conversation as tokens, with the places in it that the cache cares about."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from warmlm.chat.messages import Conversation, Message, ToolCall
from warmlm.chat.reply import ReplyFormat, thinking_markers
from warmlm.chat.template import FALLBACK, FALLBACK_STOPS, Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import context_overflow

# A Unicode noncharacter. It goes inside each control token that a user wrote, and the text is tokenised
# apart on its two sides, so the tokenizer never sees that token.
_BREAK = "\ufdd0"
_RECENT_MESSAGES = 2  # whose starts are likely places to resume from
_SEARCH_LIMIT = 256  # messages that may be looked for in vain, each through the whole prompt


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    message_ends: tuple[int, ...] = ()
    replies: tuple[range, ...] = ()  # around each assistant message
    checkpoints: tuple[int, ...] = ()  # ascending: where a later prompt is likely to part from this one
    reply_format: ReplyFormat = ReplyFormat()  # noqa: RUF009  (it is frozen)


class Prompter:
    def __init__(self, vocabulary: Vocabulary, template: Template, context: int) -> None:
        self.vocabulary, self.template = vocabulary, template
        self.maximum = context - 1  # leaves room for one token of reply
        self._thinking = thinking_markers(vocabulary.added, template.source)
        special = {text for text, token in vocabulary.added.items() if token in vocabulary.special}
        # Some models don't mark their turn tokens as special, but their template uses them.
        structural = {text for text in vocabulary.added if text.strip() and text in template.source}
        self._escape = _escaper(special | structural)
        self._escape_reply = _escaper((special | structural) - set(self._thinking or ()))

    def text(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, str):
            self.vocabulary.refuse_if_far_over(prompt, self.maximum, "prompt")
            # With nothing to go on from, a model starts a document.
            prompt = self.vocabulary.encode_document(prompt) or self._document_start()
        return Prompt(self._within_context(prompt, "prompt"), checkpoints=(len(prompt) - 1,))

    def chat(self, conversation: Conversation) -> Prompt:
        safe = self._escaped(conversation)
        text = self.template.render(safe)
        self.vocabulary.refuse_if_far_over(text, self.maximum, "messages")
        tokens = self._within_context(self._encode(text), "messages")
        history = _common_start(text, self.template.render(safe, generation_prompt=False))
        thinking = self._thinking and text[len(history) :].rstrip().endswith(self._thinking[0])
        stops = FALLBACK_STOPS if self.template.source == FALLBACK else ()
        prompt = Prompt(tokens, reply_format=ReplyFormat(self._thinking, bool(thinking), stops))
        return self._with_places(prompt, conversation.messages, len(text[len(history) :].encode(errors="replace")))

    def _document_start(self) -> list[int]:
        start = self.vocabulary.tokenizer.bos_token_id
        return sorted(self.vocabulary.eos)[:1] if start is None else [start]

    def _within_context(self, tokens: list[int], param: str) -> list[int]:
        if len(tokens) > self.maximum:
            raise context_overflow(len(tokens), self.maximum, param)
        return tokens

    def _encode(self, text: str) -> list[int]:
        first, *rest = text.split(_BREAK)
        tokens = self.vocabulary.encode(first)
        for piece in rest:
            tokens += self.vocabulary.encode_continuation(piece)
        return tokens

    def _escaped(self, conversation: Conversation) -> Conversation:
        def deep(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {deep(key): deep(member) for key, member in value.items()}
            if isinstance(value, list):
                return [deep(member) for member in value]
            return self._escape(value) if isinstance(value, str) else value

        def escaped(message: Message) -> Message:
            return Message(
                message.role,
                (self._escape_reply if message.role == "assistant" else self._escape)(message.content),
                deep(message.name),
                deep(message.reasoning),
                tuple(ToolCall(deep(call.id), deep(call.name), deep(call.arguments)) for call in message.tool_calls),
                deep(message.tool_call_id),
            )

        return Conversation(tuple(map(escaped, conversation.messages)), deep(conversation.variables))

    def _with_places(self, prompt: Prompt, messages: tuple[Message, ...], generation_prompt_bytes: int) -> Prompt:
        """Finds each message's text among the tokens. A wrong guess can only cost a cache miss."""
        pieces = [self.vocabulary.bytes_of(token) for token in prompt.tokens]
        spelled, offsets = b"".join(pieces), list(accumulate(map(len, pieces)))
        starts, ends, cursor, misses = [], [], 0, 0
        for message in messages:
            content = message.content.strip().encode(errors="replace")
            found = spelled.find(content, cursor) if content and misses < _SEARCH_LIMIT else -1
            misses += bool(content) and found < 0
            cursor = cursor if found < 0 else found + len(content)
            starts.append(None if found < 0 else bisect_right(offsets, found))
            ends.append(bisect_right(offsets, cursor))
        replies, following = [], len(prompt.tokens)
        for index in reversed(range(len(messages))):
            if messages[index].role == "assistant":
                replies.append(range(ends[index - 1] if index else 0, following))
            elif (start := starts[index]) is not None:
                following = start
        asked = [at for at, each in zip(starts, messages, strict=True) if at and each.role in ("user", "tool")]
        history_end = bisect_right(offsets, len(spelled) - generation_prompt_bytes)
        checkpoints = {*asked[:1], *asked[-_RECENT_MESSAGES:], min(history_end, len(prompt.tokens) - 1)}
        return replace(prompt, message_ends=tuple(ends), replies=tuple(replies), checkpoints=tuple(sorted(checkpoints)))


def _common_start(a: str, b: str) -> str:
    return a[: bisect_right(range(1, len(b) + 1), False, key=lambda length: not a.startswith(b[:length]))]


def _escaper(markers: Iterable[str]) -> Callable[[str], str]:
    """Looks ahead without consuming, so that markers that overlap are all broken."""
    rests: dict[str, list[str]] = {}
    for marker in markers:
        if len(marker) > 1:
            rests.setdefault(marker[0], []).append(re.escape(marker[1:]))
    pattern = re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")
    return lambda text: pattern.sub(rf"\g<0>{_BREAK}", text.replace(_BREAK, "\ufffd"))
