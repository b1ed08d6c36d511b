"""Keeps the control tokens that a client wrote from ending a turn or starting one."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from warmlm.chat.messages import IMAGE, Conversation, Message, Tool, ToolCall
from warmlm.chat.vocabulary import Vocabulary
from warmlm.json_types import Json

# A Unicode noncharacter. It is put inside each control token that a client wrote. The text before it and the text
# after it are tokenised separately, so the tokenizer never sees that token.
_BREAK = "\ufdd0"


class Escaper:
    def __init__(self, vocabulary: Vocabulary, template_source: str, allowed_in_replies: Iterable[str]) -> None:
        """`allowed_in_replies` are markers that a client may send back inside the assistant's text."""
        self._vocabulary = vocabulary
        special = {text for text, token in vocabulary.added.items() if token in vocabulary.special}
        # Some models don't mark their turn tokens as special, but their template uses them.
        structural = {text for text in vocabulary.added if text.strip() and text in template_source}
        self.text = _breaker(special | structural)
        self._reply_text = _breaker((special | structural) - set(allowed_in_replies))

    def conversation(self, conversation: Conversation) -> Conversation:
        """Escapes all the text that a template may show."""
        return replace(
            conversation,
            messages=tuple(map(self._message, conversation.messages)),
            tools=tuple(map(self._tool, conversation.tools)),
            variables=self._value(conversation.variables),
            schema=self._value(conversation.schema) if conversation.tools else conversation.schema,
        )

    def encode(self, text: str, *, continues: bool = False) -> list[int]:
        """Tokenises text that has escaped parts. With `continues`, SentencePiece adds no leading space."""
        first, *rest = text.split(_BREAK)
        tokens = self._vocabulary.encode_continuation(first) if continues else self._vocabulary.encode(first)
        for piece in rest:
            tokens += self._vocabulary.encode_continuation(piece)
        return tokens

    def _message(self, message: Message) -> Message:
        escape = self._reply_text if message.role == "assistant" else self.text
        texts = message.content.split(IMAGE) if message.images else [message.content]
        return Message(
            message.role,
            IMAGE.join(map(escape, texts)),
            self._value(message.name),
            self._value(message.reasoning),
            tuple(map(self._call, message.tool_calls)),
            self._value(message.tool_call_id),
        )

    def _call(self, call: ToolCall) -> ToolCall:
        return ToolCall(self.text(call.id), self.text(call.name), self._value(call.arguments))

    def _tool(self, tool: Tool) -> Tool:
        description = self.text(tool.description)
        return replace(
            tool, name=self.text(tool.name), description=description, parameters=self._value(tool.parameters)
        )

    def _value(self, value: Json) -> Json:
        if isinstance(value, Mapping):
            return {self._value(key): self._value(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._value(member) for member in value]
        return self.text(value) if isinstance(value, str) else value


def _breaker(markers: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that puts a break after the first character of each marker, even where they overlap."""
    rests: dict[str, list[str]] = {}
    for marker in markers:
        if len(marker) > 1:
            rests.setdefault(marker[0], []).append(re.escape(marker[1:]))
    options = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    pattern = re.compile("|".join(options) or "(?!)")

    def escape(text: str) -> str:
        cleaned = text.replace(_BREAK, "\ufffd").replace(IMAGE, "\ufffd")
        return pattern.sub(rf"\g<0>{_BREAK}", cleaned)

    return escape
