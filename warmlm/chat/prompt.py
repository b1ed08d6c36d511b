"""A conversation as tokens, with the places in it that the cache cares about."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

from warmlm.chat.call_formats import DESCRIBED, HARMONY, CallFormat
from warmlm.chat.grammar import reply_grammar
from warmlm.chat.messages import IMAGE, Conversation, Image, Message, Tool, ToolCall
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
_IMAGE_IDS = 2**30  # the cache's names for an image's tokens start here, past any vocabulary


@dataclass(frozen=True)
class Placed:
    image: Image
    start: int  # of its tokens in the prompt

    @cached_property
    def places(self) -> list[int]:
        return [self.start + index for index, token in enumerate(self.image.tokens) if token == self.image.placeholder]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    message_ends: tuple[int, ...] = ()
    replies: tuple[range, ...] = ()  # around each assistant message
    checkpoints: tuple[int, ...] = ()  # ascending: where a later prompt is likely to part from this one
    reply_format: ReplyFormat = ReplyFormat()  # noqa: RUF009  (it is frozen)
    grammar: str | None = None
    begun: str = ""  # content that the reply continues, and that the grammar covers too
    images: tuple[Placed, ...] = ()

    @cached_property
    def key(self) -> list[int]:
        """The tokens, with each image's placeholders named after its content, so that no other image matches."""
        key = list(self.tokens) if self.images else self.tokens
        for placed in self.images:
            names = hashlib.shake_256(placed.image.digest).digest(4 * len(placed.places))
            for index, place in enumerate(placed.places):
                key[place] = _IMAGE_IDS + int.from_bytes(names[4 * index : 4 * index + 4]) % _IMAGE_IDS
        return key


class Prompter:
    def __init__(
        self, vocabulary: Vocabulary, template: Template, context: int, frame: tuple[list[int], list[int]] = ([], [])
    ) -> None:
        """`frame` has the tokens that must open and close every prompt. The reply goes before the closing ones."""
        self.vocabulary, self.template, self.frame = vocabulary, template, frame
        self._why_short = ""
        self.maximum = context - 1  # leaves room for one token of reply
        self._thinking = thinking_markers(vocabulary.added, template.source)
        special = {text for text, token in vocabulary.added.items() if token in vocabulary.special}
        # Some models don't mark their turn tokens as special, but their template uses them.
        structural = {text for text in vocabulary.added if text.strip() and text in template.source}
        self._escape = _escaper(special | structural)
        self._escape_reply = _escaper((special | structural) - set(self._thinking or ()))

    def shorten(self, context: int, why: str) -> None:
        self.maximum, self._why_short = context - 1, why

    def text(self, prompt: str | list[int], images: Sequence[Image] = ()) -> Prompt:
        if isinstance(prompt, str):
            self.vocabulary.refuse_if_far_over(prompt, self.maximum, "prompt", self._why_short)
            # With nothing to go on from, a model starts a document.
            prompt = self.vocabulary.encode_document(prompt) or self._document_start()
        tokens, placed = self._finish(prompt, images, "prompt")
        return Prompt(tokens, checkpoints=(len(tokens) - 1,), images=placed)

    def chat(self, conversation: Conversation) -> Prompt:
        if conversation.continues and not conversation.messages[-1].content:
            conversation = replace(conversation, messages=conversation.messages[:-1], continues=False)
        safe, calls = self._escaped(conversation), self.template.call_format
        try:
            text, opening = self._render(safe, calls)
        except RequestError:  # templates choke on schemas that their authors did not foresee
            if calls is DESCRIBED:
                raise
            text, opening = self._render(safe, calls := DESCRIBED)
        self.vocabulary.refuse_if_far_over(text, self.maximum, "messages", self._why_short)
        images = [image for message in conversation.messages for image in message.images]
        tokens, placed = self._finish(self._encode(text), images, "messages")
        form = self._reply_format(conversation, calls, opening)
        prompt = Prompt(
            tokens,
            images=placed,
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

    def _finish(self, tokens: list[int], images: Sequence[Image], param: str) -> tuple[list[int], tuple[Placed, ...]]:
        first, last = self.frame
        tokens = [*first * (tokens[: len(first)] != first), *tokens, *last * (tokens[-len(last) :] != last)]
        tokens, placed = self._with_images(tokens, images, param) if images else (tokens, ())
        if len(tokens) > self.maximum:
            raise ContextOverflow(len(tokens), self.maximum, param, why=self._why_short)
        return tokens, placed

    def _with_images(
        self, tokens: list[int], images: Sequence[Image], param: str
    ) -> tuple[list[int], tuple[Placed, ...]]:
        marks = [index for index, token in enumerate(tokens) if token == images[0].placeholder]
        if len(marks) != len(images):
            mark = self.vocabulary.label_of(images[0].placeholder)
            raise RequestError(
                f"the prompt must have {mark} once for each image: {len(images)}, not {len(marks)}", param
            )
        expanded, placed = tokens[: marks[0]], []
        for image, mark_at, end in zip(images, marks, [*marks[1:], len(tokens)], strict=True):
            placed.append(Placed(image, len(expanded)))
            expanded += [*image.tokens, *tokens[mark_at + 1 : end]]
        return expanded, tuple(placed)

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
            escape = self._escape_reply if message.role == "assistant" else self._escape
            return Message(
                message.role,
                IMAGE.join(map(escape, message.content.split(IMAGE))) if message.images else escape(message.content),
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
            content = max(message.content.split(IMAGE), key=len).strip().encode(errors="replace")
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
    return lambda text: pattern.sub(rf"\g<0>{_BREAK}", text.replace(_BREAK, "\ufffd").replace(IMAGE, "\ufffd"))
