"""A conversation as tokens, with the places in it that the cache cares about."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from warmlm.chat.call_formats import DESCRIBED, HARMONY, CallFormat
from warmlm.chat.grammar import reply_grammar
from warmlm.chat.messages import Conversation, Message, Tool, ToolCall
from warmlm.chat.reply import ReplyFormat, thinking_markers
from warmlm.chat.template import FALLBACK, FALLBACK_STOPS, Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import ContextOverflow, RequestError

# A Unicode noncharacter. It goes inside each control token that a user wrote, and the text is tokenised
# apart on its two sides, so the tokenizer never sees that token.
_BREAK = "\ufdd0"
_CUT = "\ufdd1"  # marks where a message that is to be continued ends
_RECENT_MESSAGES = 2  # whose starts are likely places to resume from
_SEARCH_LIMIT = 256  # messages that may be looked for in vain, each through the whole prompt


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    message_ends: tuple[int, ...] = ()
    replies: tuple[range, ...] = ()  # around each assistant message
    checkpoints: tuple[int, ...] = ()  # ascending: where a later prompt is likely to part from this one
    reply_format: ReplyFormat = ReplyFormat()  # noqa: RUF009  (it is frozen)
    grammar: str | None = None
    begun: str = ""  # content that the reply continues, and that the grammar covers too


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

    def count(self, conversation: Conversation) -> int:
        """Also for a conversation that does not fit: agents ask in order to find that out."""
        try:
            return len(self.chat(conversation).tokens)
        except ContextOverflow as overflow:
            return overflow.tokens

    def chat(self, conversation: Conversation) -> Prompt:
        if conversation.continues and not conversation.messages[-1].content:
            conversation = replace(conversation, messages=conversation.messages[:-1], continues=False)
        safe, calls = self._escaped(conversation), self.template.call_format
        try:
            text, opening = self._render(safe, calls)
        except RequestError:  # templates choke on schemas that their authors did not foresee
            text, opening = self._render(safe, calls := DESCRIBED)
        self.vocabulary.refuse_if_far_over(text, self.maximum, "messages")
        form = self._reply_format(conversation, calls, opening)
        prompt = Prompt(
            self._within_context(self._encode(text), "messages"),
            reply_format=form,
            grammar=reply_grammar(conversation, form),
            begun=conversation.messages[-1].content if conversation.continues and form.begins_in == "content" else "",
        )
        return self._with_places(prompt, conversation.messages, len(opening.encode(errors="replace")))

    def _render(self, conversation: Conversation, calls: CallFormat) -> tuple[str, str]:
        """The prompt, and the end of it that opens the reply."""
        if conversation.continues:
            *earlier, last = conversation.messages
            marked = replace(conversation, messages=(*earlier, replace(last, content=last.content + _CUT)))
            text, found, _ = self.template.render(marked, calls, generation_prompt=False).rpartition(_CUT)
            if not found:
                raise RequestError("the model's chat template drops the message that is to be continued", "messages")
            return text, last.content
        text = self.template.render(conversation, calls)
        history = _common_start(text, self.template.render(conversation, calls, generation_prompt=False))
        return text, text[len(history) :]

    def _reply_format(self, conversation: Conversation, calls: CallFormat, opening: str) -> ReplyFormat:
        harmony = self.template.call_format is HARMONY
        strict = (
            conversation.must_call or conversation.schema is not None or any(each.strict for each in conversation.tools)
        )
        return ReplyFormat(
            thinking=self._thinking,
            harmony=harmony,
            begins_in=self._begins_in(opening, conversation.continues),
            stops=FALLBACK_STOPS if self.template.source == FALLBACK else (),
            calls=(HARMONY if harmony else calls) if conversation.tools else None,
            tools=conversation.tools,
            parallel_calls=conversation.parallel_calls,
            # Where calls have a marker, one without it would slip past the grammar.
            bare_calls=calls.bare and not (strict and calls.start),
            json_content=conversation.schema is not None,
        )

    def _begins_in(self, opening: str, continues: bool) -> Literal["start", "thinking", "content"]:
        opened, closed = (opening.rfind(marker) for marker in self._thinking) if self._thinking else (-1, -1)
        if opened > closed:
            return "thinking"
        return "content" if closed >= 0 or continues else "start"

    def _document_start(self) -> list[int]:
        start = self.vocabulary.tokenizer.bos_token_id
        return sorted(self.vocabulary.eos)[:1] if start is None else [start]

    def _within_context(self, tokens: list[int], param: str) -> list[int]:
        if len(tokens) > self.maximum:
            raise ContextOverflow(len(tokens), self.maximum, param)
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

        tools = tuple(
            Tool(deep(each.name), deep(each.description), deep(each.parameters)) for each in conversation.tools
        )
        messages = tuple(map(escaped, conversation.messages))
        return replace(conversation, messages=messages, variables=deep(conversation.variables), tools=tools)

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
