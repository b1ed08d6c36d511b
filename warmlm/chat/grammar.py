"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

from warmlm.chat.formats.description import CallFormat, Channels, ReasoningFormat
from warmlm.chat.formats.rules import ANY_TEXT, Rules, call_rule, literal
from warmlm.chat.messages import Conversation
from warmlm.chat.reply import ReplyFormat
from warmlm.chat.schema import json_rule

_GAP = r"/[ \n]{1,2}/?"
_NOT_JSON = r"/[^\[{\s](?s:.*)/"
_MAX_IGNORED = 2  # markers in a row, as when an empty answer opens and closes before the calls


def reply_grammar(conversation: Conversation, form: ReplyFormat) -> str | None:
    """Returns the grammar of the whole reply, or None if the reply is free."""
    has_strict_tool = any(tool.strict for tool in conversation.tools)
    if not (conversation.must_call or conversation.schema is not None or has_strict_tool):
        return None
    return _ReplyGrammar(conversation, form).write()


class _ReplyGrammar:
    def __init__(self, conversation: Conversation, form: ReplyFormat) -> None:
        self._form = form
        self._rules = Rules()
        self._is_free_text = conversation.schema is None and not conversation.must_call
        self._answer = ""
        if conversation.schema is not None and not conversation.must_call:
            self._answer = self._rules.rule(json_rule(conversation.schema))
        self._call = ""
        if form.calls:
            is_forced = bool(conversation.must_call)
            tools = conversation.must_call or conversation.tools
            options = [call_rule(self._rules, form.calls, tool, exact=is_forced or tool.strict) for tool in tools]
            self._call = self._rules.rule(*options)

    def write(self) -> str:
        reasoning = self._form.reasoning
        if reasoning and reasoning.channels:
            return self._rules.grammar(self._with_channels(reasoning, reasoning.channels))
        return self._rules.grammar(self._with_markers())

    def _with_markers(self) -> str:
        form = self._form
        if self._is_free_text:
            assert form.calls is not None
            # Free text already covers reasoning that the model opens itself.
            needs_reasoning = form.begins_in == "thinking" or not form.calls.start
            return f"{self._reasoning() if needs_reasoning else ''} {self._free_text(form.calls)}"
        bodies = [self._answer] if self._answer else []
        if form.calls:
            bodies.append(self._blocks(form.calls))
        ignored = f"{self._rules.rule(*map(literal, form.ignored))}? " if form.ignored else ""
        return f"{self._reasoning()} {ignored * _MAX_IGNORED} {self._rules.rule(*bodies)}"

    def _with_channels(self, reasoning: ReasoningFormat, channels: Channels) -> str:
        form = self._form
        answer = ANY_TEXT if self._is_free_text else self._answer
        if form.begins_in == "content" and answer:
            return answer
        bodies = [f"{literal(channels.answer)} {answer}"] if answer else []
        if form.calls:
            bodies.append(self._block(form.calls))
        thought = f"{literal(reasoning.start)} {self._rules.up_to(reasoning.end)} {literal(channels.next_message)}"
        return f"({thought})? {self._rules.rule(*bodies)}"

    def _reasoning(self) -> str:
        reasoning = self._form.reasoning
        if reasoning is None or self._form.begins_in == "content":
            return ""
        thought = f"{self._rules.up_to(reasoning.end)} {_GAP}"
        return thought if self._form.begins_in == "thinking" else f"({literal(reasoning.start)} {thought})?"

    def _block(self, calls: CallFormat, *, after: str = "") -> str:
        """Returns the rule for one block of calls, or for what follows its first text, `after`."""
        opening, _, closing = calls.block.partition("$calls")
        has_several = calls.separator is not None and self._form.parallel_calls
        separator = calls.separator or ""
        more = f"({literal(separator)} {self._call})*" if has_several else ""
        # The lexer never backtracks, so a separator must not be the start of a longer text that may stand in its place.
        shared = separator if closing.startswith(separator) else ""
        end = f"{literal(shared)} {literal(closing.removeprefix(shared))}"
        return self._rules.rule(f"{literal(opening.removeprefix(after))} {self._call} {more} {end}")

    def _blocks(self, calls: CallFormat) -> str:
        block = self._block(calls)
        if calls.separator is None and calls.start and self._form.parallel_calls:
            # A model that would go on in prose must not be pushed into another call. Its prose ends the reply.
            return f"{block} {self._free_text(calls)}"
        return block

    def _free_text(self, calls: CallFormat) -> str:
        """Returns the rule for any text in which each opening marker is followed by valid calls."""
        if not calls.start:
            return self._rules.rule(self._block(calls), _NOT_JSON)
        reasoning = self._form.reasoning
        other_markers = [*self._form.ignored, reasoning.start if reasoning else ""]
        other_ends = [each.removeprefix(calls.start) for each in other_markers if each.startswith(calls.start)]
        continuation = self._rules.rule(self._block(calls, after=calls.start), *map(literal, other_ends))
        marked = f"{self._rules.up_to(calls.start)} {continuation}"
        text = self._rules.rule(ANY_TEXT)
        # Where nothing closes a block of several calls, text after one could pass for another.
        is_unclosed = calls.separator is not None and calls.block.endswith("$calls")
        return self._rules.rule(marked, text) if is_unclosed else f"({marked})* {text}"
