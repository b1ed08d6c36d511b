"""Turns a conversation or a text into a prompt, with one model's template and tokenizer."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from warmlm.chat.formats.calls import GENERIC
from warmlm.chat.formats.reasoning import reasoning_formats
from warmlm.chat.grammar import reply_grammar
from warmlm.chat.messages import Conversation, Image, Message, system_length
from warmlm.chat.prompts.escaping import Escaper
from warmlm.chat.prompts.history import stable
from warmlm.chat.prompts.images import Placed, with_images, with_margins
from warmlm.chat.prompts.infill import infill_format, infill_parts
from warmlm.chat.prompts.opening import open_reply
from warmlm.chat.prompts.places import Places
from warmlm.chat.prompts.prompt import Prompt
from warmlm.chat.prompts.truncation import Truncator, cut_before
from warmlm.chat.reply import ReplyFormat
from warmlm.chat.templates.template import Template
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import ContextOverflow, RequestError

log = logging.getLogger(__name__)

_REPLY_SHARE = 8  # A prompt that is cut leaves at least this fraction of the context for the reply.
_TOO_LONG = "context_length_exceeded"
_NEXT_TEXT = "Whatever comes next."


class Prompter:
    """Makes the prompts of one model."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: Template,
        context: int,
        frame: tuple[list[int], list[int]] = ([], []),
        system: str | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.template = template
        self.frame = frame  # the tokens that must open and close every prompt; the reply goes before the closing ones
        self.system = system  # for a conversation that has no system prompt
        self.examples: tuple[Message, ...] = ()  # turns that come before every conversation
        self.maximum = context - 1  # leaves room for one token of reply
        self._why_short = ""
        self._reasoning = reasoning_formats(template.traits.sample, vocabulary.added)
        self._truncator = Truncator(vocabulary, template)
        self._infill = infill_format(vocabulary.added)
        in_replies = [text for each in self._reasoning[:1] if not each.hint for text in (each.start, each.end)]
        self._escaper = Escaper(vocabulary, template.source, in_replies)

    @property
    def can_think(self) -> bool:
        return bool(self._reasoning)

    @property
    def can_infill(self) -> bool:
        return self._infill is not None

    def log_formats(self, model: str) -> None:
        """Logs how a model that has just loaded is prompted."""
        calls = self.template.call_format
        tools = "taught in the system prompt" if calls is GENERIC else "its own"
        reasoning = f"opens with {self._reasoning[0].start.strip()}" if self._reasoning else "has no markers"
        log.info("%s: the tool-call format is %s (%s), and reasoning %s", model, calls.name, tools, reasoning)

    def shorten(self, context: int, why: str) -> None:
        """Lowers the context. `why` goes into the error for a prompt that is too long."""
        self.maximum = context - 1
        self._why_short = why

    def text(self, prompt: str | list[int], images: Sequence[Image] = (), *, truncate: bool = False) -> Prompt:
        """Makes the prompt for a text that is to be continued. With `truncate`, a long one loses its start."""
        truncate = truncate and not images
        if isinstance(prompt, str):
            if not truncate:
                self.vocabulary.refuse_if_far_over(prompt, self.maximum, "prompt", self._why_short)
            prompt = self.vocabulary.encode_document(with_margins(self.vocabulary, prompt, images))
        kept = self._end_that_fits(prompt) if truncate else prompt
        tokens, placed = self._finish(kept, images, "prompt")
        return Prompt(tokens, snapshot_points=(len(tokens) - 1,), images=placed, dropped_tokens=len(prompt) - len(kept))

    def infill(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> Prompt:
        """Makes the prompt for the text between `prefix` and `suffix`. `files` are other files' names and texts."""
        form = self._infill
        if form is None:
            message = "this model can't fill in the middle: its tokenizer has no FIM tokens; use a code model"
            raise RequestError(message, "suffix")
        parts = infill_parts(form, self.vocabulary.added, prefix, suffix, files)
        all_text = "".join(part for part in parts if isinstance(part, str))
        self.vocabulary.refuse_if_far_over(all_text, self.maximum, "prompt", self._why_short)
        start = self.vocabulary.tokenizer.bos_token_id
        tokens = [start] if start in self.vocabulary.encode_document("")[:1] else []
        text_ends = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
                continue
            tokens += self._escaper.encode(self._escaper.text(part), continues=True)
            text_ends.append(len(tokens) - 1)  # The last token may change as the user types on.
        tokens, _ = self._finish(tokens, (), "prompt")
        ends = (*form.tokens, form.file_separator, *form.ends)
        stops = tuple(end for end in ends if end in self.vocabulary.added)
        snapshot_points = sorted({*text_ends[-3:], len(tokens) - 1} - {0})
        return Prompt(tokens, snapshot_points=tuple(snapshot_points), reply_format=ReplyFormat(stops=stops))

    def chat(self, conversation: Conversation) -> Prompt:
        conversation = self._prepared(conversation)
        prompt = self._fitting(conversation)
        return replace(prompt, grammar=reply_grammar(conversation, prompt.reply_format))

    def next_turn_prefix(
        self, conversation: Conversation, reply: Message, dropped: range = range(0), next_tokens: int = 0
    ) -> Prompt | None:
        """Returns the start of the next turn's prompt, or None if the cached tokens are that start already.

        The client is expected to leave out the `dropped` messages, and to add one of about `next_tokens` tokens.
        """
        if conversation.continues:
            return None
        repeats = 1 + min(next_tokens, self.maximum // 2) // len(self.vocabulary.encode(_NEXT_TEXT))
        added = Message("user", " ".join([_NEXT_TEXT] * repeats))
        if reply.tool_calls:
            added = replace(added, role="tool", tool_call_id=reply.tool_calls[0].id)
        history = (*conversation.messages, reply)
        messages = (*history[: dropped.start], *history[dropped.stop :], added)
        try:
            current = self._fitting(self._prepared(conversation)).tokens
            following = self._fitting(self._prepared(replace(conversation, messages=messages)))
        except RequestError:
            return None
        reply_text = self.vocabulary.decode(following.tokens[len(current) - 1 :])
        if following.tokens[: len(current) - 1] == current[:-1] and (reply.reasoning or "").strip() in reply_text:
            return None
        # The last token before the question may merge with the question's first.
        end = following.message_ends[-1] - len(self.vocabulary.encode(added.content)) - 1
        if end <= 0 or any(placed.start + len(placed.image.tokens) > end for placed in following.images):
            return None
        return Prompt(
            following.tokens[:end],
            message_ends=tuple(place for place in following.message_ends if place <= end),
            replies=tuple(range(each.start, min(each.stop, end)) for each in following.replies if each.start < end),
            snapshot_points=(end - 1,),
            images=following.images,
        )

    def _prepared(self, conversation: Conversation) -> Conversation:
        conversation = stable(conversation)
        messages = conversation.messages
        if conversation.continues and not messages[-1].content:
            messages = messages[:-1]
            conversation = replace(conversation, continues=False)
        if self.system and not system_length(messages):
            messages = (Message("system", self.system), *messages)
        start = system_length(messages)
        return replace(conversation, messages=(*messages[:start], *self.examples, *messages[start:]))

    def _fitting(self, conversation: Conversation) -> Prompt:
        """Makes the prompt for the whole chat, or for as much of its end as fits, if it may be truncated."""
        try:
            return self._whole(conversation)
        except RequestError as error:
            if not conversation.truncate or error.code != _TOO_LONG:
                raise
            overflow = error
        cuts = self._truncator.cuts(conversation, self.truncated_maximum)
        if not cuts:
            raise overflow

        @cache
        def cut_at(index: int) -> Prompt:
            shorter = cut_before(conversation, index)
            return replace(self._whole(shorter), dropped_messages=len(conversation.messages) - len(shorter.messages))

        def leaves_room(index: int) -> bool:
            try:
                return len(cut_at(index).tokens) <= self.truncated_maximum
            except RequestError as error:
                return error.code != _TOO_LONG

        # The last cut leaves only the latest turn, which may fill the context.
        return cut_at(cuts[bisect_left(cuts[:-1], True, key=leaves_room)])

    @property
    def truncated_maximum(self) -> int:
        """The most tokens of a prompt that has been truncated."""
        return self.maximum - self.maximum // _REPLY_SHARE

    def _whole(self, conversation: Conversation) -> Prompt:
        # Every template renders these messages, so a chat that is far too long is refused before rendering.
        asked = "\n".join(message.content for message in conversation.messages if message.role != "assistant")
        self.vocabulary.refuse_if_far_over(asked, self.maximum, "messages", self._why_short)
        rendered = self.template.prompt_for(self._escaper.conversation(conversation))
        rendered, form = open_reply(conversation, rendered, self.template, self._reasoning)
        form = replace(form, drops_first_space=self.vocabulary.adds_space and not conversation.continues)
        self.vocabulary.refuse_if_far_over(rendered.text, self.maximum, "messages", self._why_short)
        images = [image for message in conversation.messages for image in message.images]
        text = with_margins(self.vocabulary, rendered.text, images)
        tokens, placed = self._finish(self._escaper.encode(text), images, "messages")
        places = Places(self.vocabulary, tokens, conversation.messages)
        continues_content = conversation.continues and form.begins_in == "content"
        return Prompt(
            tokens,
            message_ends=tuple(places.ends),
            replies=places.replies(),
            snapshot_points=places.snapshot_points(rendered.opening),
            reply_format=form,
            begun=conversation.messages[-1].content if continues_content else form.opened_with,
            images=placed,
        )

    def _end_that_fits(self, tokens: list[int]) -> list[int]:
        """Drops tokens after the start token in large steps, so that a text that grows keeps the same cut."""
        frame_length = sum(map(len, self.frame))
        if len(tokens) + frame_length <= self.maximum:
            return tokens
        start = tokens[:1] if tokens[0] == self.vocabulary.tokenizer.bos_token_id else []
        step = max(1, self.truncated_maximum // 2)
        excess = len(tokens) + frame_length - self.truncated_maximum
        dropped = -(-excess // step) * step
        return start + tokens[len(start) + dropped :]

    def _finish(self, tokens: list[int], images: Sequence[Image], param: str) -> tuple[list[int], tuple[Placed, ...]]:
        opening, closing = self.frame
        tokens = tokens or self._document_start()
        if tokens[: len(opening)] != opening:
            tokens = opening + tokens
        if closing and tokens[-len(closing) :] != closing:
            tokens = tokens + closing
        tokens, placed = with_images(self.vocabulary, tokens, images, param) if images else (list(tokens), ())
        if len(tokens) > self.maximum:
            raise ContextOverflow(len(tokens), self.maximum, param, why=self._why_short)
        return tokens, placed

    def _document_start(self) -> list[int]:
        """Returns the tokens for an empty prompt: the model's start token, or else an end token."""
        start = self.vocabulary.tokenizer.bos_token_id
        tokens = sorted(self.vocabulary.eos)[:1] if start is None else [start]
        if not tokens:
            raise RequestError("the prompt is empty, and the model has no token that starts a text", "prompt")
        return tokens
