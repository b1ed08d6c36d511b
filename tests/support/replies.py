"""Splits a reply in any of the tool-call formats, fed in pieces."""

from dataclasses import replace
from itertools import groupby, pairwise

from warmlm.chat.call_formats import DESCRIBED, formats_for
from warmlm.chat.harmony import HarmonySplitter
from warmlm.chat.messages import Tool
from warmlm.chat.reply import ReplyFormat, ReplySplitter, Thought

TOOL = Tool("f", "", {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}})
FORMATS = {each.name: each for each in reversed([DESCRIBED, *formats_for("<|channel|><|message|><|start_header_id|>")])}


def form_for(name, **options):
    calls = FORMATS[name]
    form = ReplyFormat(("<think>", "</think>"), name == "harmony", calls=calls, tools=(TOOL,), bare_calls=calls.bare)
    return replace(form, **options)


def split(form, text, cuts=(), cut_off=False):
    splitter = (HarmonySplitter if form.harmony else ReplySplitter)(form)
    ends = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    parts = [part for start, end in pairwise(ends) for part in splitter.feed(text[start:end])]
    merged = []
    for kind, group in groupby([*parts, *splitter.finish(cut_off=cut_off)], type):
        run = list(group)
        merged += (
            ["".join(run)] if kind is str else [Thought("".join(each.text for each in run))] if kind is Thought else run
        )
    return merged
