"""Splits a reply in any of the tool-call formats, fed in pieces."""

from dataclasses import replace
from itertools import groupby, pairwise

from warmlm.chat.formats.calls import CALL_FORMATS, GENERIC
from warmlm.chat.formats.reasoning import REASONING_FORMATS, THINK
from warmlm.chat.messages import Tool
from warmlm.chat.reply import ReplyFormat, Thought
from warmlm.chat.splitters import splitter_for

TOOL = Tool("f", "", {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}})
WITH_CHANNELS = {each.channels.calls.name: each for each in REASONING_FORMATS if each.channels}
FORMATS = {each.name: each for each in (GENERIC, *CALL_FORMATS, *(r.channels.calls for r in WITH_CHANNELS.values()))}


def form_for(name="hermes", **options):
    calls = FORMATS["hermes" if name == "json" else name]
    reasoning = options.pop("reasoning", WITH_CHANNELS.get(name, THINK))
    form = ReplyFormat(reasoning, ignored=(*reasoning.ignored, *calls.ignored), calls=calls, tools=(TOOL,))
    return replace(form, **options)


def split(form, text, cuts=(), cut_off=False):
    splitter = splitter_for(form)
    ends = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    parts = [part for start, end in pairwise(ends) for part in splitter.feed(text[start:end])]
    merged = []
    for kind, group in groupby([*parts, *splitter.finish(cut_off=cut_off)], type):
        if kind is str:
            merged.append("".join(group))
        elif kind is Thought:
            merged.append(Thought("".join(each.text for each in group)))
        else:
            merged += group
    return merged
