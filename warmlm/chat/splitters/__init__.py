"""Splits generated text into reasoning, content and tool calls. No split of the text changes the result."""

from collections.abc import Iterator
from typing import Protocol

from warmlm.chat.reply import Part, ReplyFormat
from warmlm.chat.splitters.channels import ChannelSplitter
from warmlm.chat.splitters.marked import MarkedSplitter


class Splitter(Protocol):
    @property
    def thinking(self) -> bool:
        """Whether the text so far ends inside reasoning."""

    @property
    def in_call(self) -> bool:
        """Whether the text so far may end inside a call, where every control token is text."""

    def feed(self, text: str) -> Iterator[Part]:
        """Takes more text, and yields the parts that no later text can change."""

    def finish(self, *, cut_off: bool) -> Iterator[Part]:
        """Yields what was held back. `cut_off` says that a limit ended the reply, and not the model."""


def splitter_for(form: ReplyFormat) -> Splitter:
    """Returns a splitter for one reply."""
    if form.reasoning and form.reasoning.channels:
        return ChannelSplitter(form, form.reasoning, form.reasoning.channels)
    return MarkedSplitter(form)
