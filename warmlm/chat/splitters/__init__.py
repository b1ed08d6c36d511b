"""Splits generated text into reasoning, content and tool calls."""

from warmlm.chat.harmony import HarmonySplitter
from warmlm.chat.reply import ReplyFormat, ReplySplitter


def splitter_for(form: ReplyFormat) -> ReplySplitter | HarmonySplitter:
    """Returns a splitter for one reply."""
    return HarmonySplitter(form) if form.harmony else ReplySplitter(form)
