"""Finds out what a template takes and which tool-call format it writes, by rendering small conversations."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from warmlm.chat.formats.calls import CALL_FORMATS, GENERIC
from warmlm.chat.formats.cursor import Cursor, Mismatch
from warmlm.chat.formats.description import CallFormat
from warmlm.chat.formats.reading import CallReader
from warmlm.chat.formats.reasoning import reasoning_formats
from warmlm.chat.formats.writing import write_calls
from warmlm.chat.markers import common_length
from warmlm.chat.messages import Message, Tool, ToolCall
from warmlm.chat.templates.convention import Convention, Render
from warmlm.chat.templates.limits import TemplateLimit
from warmlm.json_types import JsonObject

_SYSTEM = Message("system", "PROBE-SYSTEM")
_USER = Message("user", "PROBE-USER")
_REPLY = Message("assistant", "PROBE-REPLY")
_NEXT_USER = Message("user", "PROBE-NEXT")
_REASONING = "PROBE-REASONING"
_PROPERTIES = {"city": {"type": "string", "description": "c"}, "days": {"type": "integer", "description": "d"}}
_TOOL = Tool("probe", "PROBE-TOOL", {"type": "object", "properties": _PROPERTIES, "required": ["city"]})
# Mistral's templates take only ids of nine letters and digits.
_CALL = ToolCall("000000000", "probe", {"city": "Oslo", "days": 3})
_SECOND_CALL = ToolCall("000000001", "probe", {"city": "Lima", "days": 4})
_CALLING = Message("assistant", tool_calls=(_CALL,))
_TALKING_AND_CALLING = replace(_REPLY, tool_calls=(_CALL,))
_RESULT = Message("tool", "PROBE-RESULT", name="probe", tool_call_id=_CALL.id)


@dataclass(frozen=True)
class Traits:
    """Says what one template does with each kind of message."""

    convention: Convention
    sample: str  # the template's source and some of its output, in which to look for markers
    shows_user: bool
    takes_system: bool
    takes_late_system: bool
    takes_developer: bool
    takes_reply_first: bool  # whether the assistant may speak before the user does
    has_thinking_switch: bool  # whether a variable named `thinking` turns reasoning on and off
    call_format: CallFormat = GENERIC
    shows_tools: bool = False
    writes_calls: bool = False
    shows_results: bool = False
    takes_calls_first: bool = True  # in a history with no message from the user
    takes_several_calls: bool = True
    takes_stray_results: bool = True  # results that answer no call in the turn before them
    takes_text_beside_reasoning: bool = True  # in a turn with calls
    takes_text_beside_calls: bool = True  # If not, such text closes the turn, and no reply is opened.
    keeps_system_after_result: bool = True
    keeps_tools_after_result: bool = True


def try_rendering(
    convention: Convention, messages: Sequence[Message], tools: Sequence[Tool] = (), variables: JsonObject | None = None
) -> str:
    """Returns the prompt, or nothing if the template refuses."""
    try:
        return convention.apply(messages, tools, variables or {}, generation_prompt=True)
    except TemplateLimit:
        raise
    except Exception:  # Templates raise all sorts.
        return ""


def accepts(convention: Convention, tools: Sequence[Tool] = (), variables: JsonObject | None = None) -> bool:
    """Says whether the template renders a short conversation with these tools and variables."""
    return bool(try_rendering(convention, [_USER], tools, variables))


def probe(render: Render, source: str) -> Traits:
    convention = _convention_of(render)
    opening = try_rendering(convention, [_USER])
    with_thinking = [try_rendering(convention, [_USER], variables={"thinking": each}) for each in (True, False)]
    developer = replace(_SYSTEM, role="developer")
    traits = Traits(
        convention,
        sample=source + opening,
        shows_user=_USER.content in opening,
        takes_system=_shows(convention, [_SYSTEM, _USER], _SYSTEM.content),
        takes_late_system=_shows(
            convention, [_USER, _REPLY, _SYSTEM, _NEXT_USER], _REPLY.content, _SYSTEM.content, _NEXT_USER.content
        ),
        takes_developer="developer" in source and _shows(convention, [developer, _USER], developer.content),
        takes_reply_first=_shows(convention, [_REPLY, _NEXT_USER], _REPLY.content, _NEXT_USER.content),
        has_thinking_switch="enable_thinking" not in source and all(with_thinking) and len(set(with_thinking)) == 2,
    )
    return _with_tools(traits)


def _shows(convention: Convention, messages: Sequence[Message], *texts: str) -> bool:
    """Says whether the template renders these texts, in this order. Some drop or move what they don't expect."""
    tools = [_TOOL] if any(message.tool_calls for message in messages) else []
    return bool(re.search(".*".join(texts), try_rendering(convention, messages, tools), re.DOTALL))


def _first_showing(conventions: Sequence[Convention], messages: Sequence[Message], text: str) -> Convention:
    return next((each for each in conventions if _shows(each, messages, text)), conventions[0])


def _convention_of(render: Render) -> Convention:
    usual = Convention(render)
    others = [
        replace(usual, content_as_parts=True),
        replace(usual, needs_tools=True),
        replace(usual, tools_variable="functions"),
    ]
    convention = _first_showing([usual, *others], [_USER], _USER.content)
    with_reasoning = replace(convention, needs_reasoning=True)
    convention = _first_showing([convention, with_reasoning], [_USER, _REPLY, _NEXT_USER], _REPLY.content)
    # A template that only prints the list of parts does not read them.
    reasoned = [_USER, replace(_REPLY, reasoning=_REASONING)]
    with_part = replace(convention, reasoning_as_part=True)
    if not _shows(convention, reasoned, _REASONING) and not _shows(with_part, reasoned, "'thinking'|\"thinking\""):
        return _first_showing([convention, with_part], reasoned, _REASONING)
    return convention


def _with_tools(traits: Traits) -> Traits:
    convention = traits.convention
    for candidate in (convention, replace(convention, tools_variable="xml_tools")):  # The second is SmolLM3's.
        shows_tools = _TOOL.description in try_rendering(candidate, [_USER], [_TOOL])
        if shows_tools:
            convention = candidate
            break
    convention, written_format = _written_format(convention, traits.sample)
    call_format = written_format or _mentioned_format(traits.sample + try_rendering(convention, [_USER], [_TOOL]))
    if call_format is None:
        return traits
    # A template that drops the calls of a turn with text is given them as text too.
    writes_calls = bool(written_format) and _shows(convention, [_USER, _TALKING_AND_CALLING, _RESULT], "Oslo")
    calling = _CALLING if writes_calls else _REPLY
    exchange = [_USER, calling, _RESULT]
    convention = _first_showing(
        [convention, replace(convention, result_role="tool_response")], exchange, _RESULT.content
    )
    after_result = try_rendering(convention, [_SYSTEM, *exchange], [_TOOL])
    shows_results = _shows(convention, exchange, _RESULT.content)
    traits = replace(
        traits,
        convention=convention,
        call_format=call_format,
        shows_tools=shows_tools,
        writes_calls=writes_calls,
        shows_results=shows_results,
        keeps_system_after_result=_SYSTEM.content in after_result or not (traits.takes_system and shows_results),
        keeps_tools_after_result=_TOOL.description in after_result or not shows_results,
    )
    if not writes_calls:
        return traits
    twice = Message("assistant", tool_calls=(_CALL, _SECOND_CALL))
    second_result = replace(_RESULT, tool_call_id=_SECOND_CALL.id)
    with_text = try_rendering(convention, [_USER, _TALKING_AND_CALLING, _RESULT], [_TOOL])
    with_both = replace(_TALKING_AND_CALLING, reasoning=_REASONING)
    return replace(
        traits,
        takes_calls_first=_shows(convention, [_CALLING, _RESULT], "Oslo", _RESULT.content),
        takes_stray_results=_shows(convention, [_USER, _REPLY, _RESULT], _RESULT.content),
        takes_several_calls=_shows(convention, [_USER, twice, _RESULT, second_result], "Oslo", "Lima"),
        takes_text_beside_calls=_REPLY.content not in with_text.partition(_RESULT.content)[2],
        takes_text_beside_reasoning=_shows(convention, [_USER, with_both, _RESULT], "Oslo"),
    )


def _written_format(convention: Convention, sample: str) -> tuple[Convention, CallFormat | None]:
    """Finds the format that parses a call that the template wrote. Of several, the one that writes it alike wins."""
    for candidate in (convention, replace(convention, arguments_as_text=True)):
        text = try_rendering(candidate, [_USER, _CALLING, _RESULT], [_TOOL])
        turn = text.rpartition(_USER.content)[2].partition(_RESULT.content)[0]
        if "Oslo" not in turn:
            continue
        for reasoning in reasoning_formats(sample, ()):
            if reasoning.channels:
                return candidate, reasoning.channels.calls
        plain_turn = try_rendering(candidate, [_USER, _REPLY], [_TOOL]).rpartition(_USER.content)[2]
        readers = [each for each in CALL_FORMATS if _reads_back(each, turn, plain_turn)]
        if readers:
            return candidate, max(readers, key=partial(_likeness, turn))
    return convention, None


def _likeness(turn: str, form: CallFormat) -> tuple[bool, int]:
    """Says whether the format writes the turn's call exactly, and how far it does if blank space is left out."""
    written = write_calls(form, [_CALL])
    own = "".join(written.split())
    theirs = "".join(turn[turn.rfind(form.start, 0, turn.index("Oslo")) :].split())
    return written in turn, common_length(own, theirs)


def _reads_back(form: CallFormat, turn: str, plain_turn: str) -> bool:
    # A call with no marker begins where the text of an ordinary reply does.
    start = turn.rfind(form.start, 0, turn.index("Oslo")) if form.start else plain_turn.find(_REPLY.content)
    if start < 0:
        return False
    with suppress(Mismatch):
        calls = CallReader(form, [_TOOL]).block(Cursor(turn[start:], final=True))
        return calls == [replace(_CALL, id="")]
    return False


def _mentioned_format(sample: str) -> CallFormat | None:
    """Finds the format of a template that never writes past calls, from the markers that it mentions."""
    hinted = [form for form in CALL_FORMATS if any(hint in sample for hint in form.hints)]
    tagged = [form for form in CALL_FORMATS if form.start.startswith("<") and form.start.endswith(">")]
    return next(iter(hinted or [form for form in tagged if form.start in sample]), None)
