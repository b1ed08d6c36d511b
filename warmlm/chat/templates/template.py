"""Renders a conversation with the model's chat template, reshaping it to what that template takes."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from warmlm.chat.formats.calls import GENERIC
from warmlm.chat.markers import common_length
from warmlm.chat.messages import Conversation, Message, Tool
from warmlm.chat.prompts.history import stable
from warmlm.chat.prompts.key_order import in_usual_order
from warmlm.chat.templates import reshaping, tool_text
from warmlm.chat.templates.convention import Render
from warmlm.chat.templates.jinja import JinjaRenderer
from warmlm.chat.templates.limits import TemplateLimit
from warmlm.chat.templates.traits import accepts, probe
from warmlm.chat.templates.variables import template_variables
from warmlm.errors import RequestError, one_line
from warmlm.json_types import JsonObject

log = logging.getLogger(__name__)

# For a model with no template. A reply's own leading space is kept, so that the next turn matches the cache.
FALLBACK = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ m.role | capitalize }}:{{ '' if m.content[:1].isspace() else ' ' }}{{ m.content }}{{ '\\n\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
FALLBACK_STOPS = ("\n\nUser:", "\nUser:")

MAX_SOURCE_LENGTH = 2**20  # characters; the longest real template has about 60,000
_SHORT_HISTORY = 32  # messages
_CUT = "\ufdd1"  # A Unicode noncharacter, which marks where a message that is to be continued ends.
# These are set from the request itself, or are options of transformers that would be ignored here.
_RESERVED = frozenset({
    "messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "conversation", "self",
    "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs",
    "return_assistant_tokens_mask",
})  # fmt: skip


@dataclass(frozen=True)
class Rendered:
    text: str
    opening: str  # the generation prompt: the end of the text, which opens the reply


@dataclass(frozen=True)
class _Shape:
    """Holds one way to show a conversation to the template."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    fallback: str = ""  # how this shape degrades the prompt, for the log


class Template:
    def __init__(self, render: Render, source: str, special_tokens: JsonObject | None = None) -> None:
        """`render` takes messages as dicts, and variables by name. `source` is empty for one written in Python."""
        self.source = source
        self.traits = probe(render, source)
        self.call_format = self.traits.call_format
        self.special_tokens = special_tokens or {}

    @classmethod
    def from_jinja(cls, source: str | Mapping[str, str] | None, special_tokens: JsonObject) -> "Template":
        """Takes a tokenizer's `chat_template` and `special_tokens_map`. Raises ValueError if the template is bad."""
        sources = source if isinstance(source, Mapping) else {"default": FALLBACK if source is None else source}
        text = "".join(sources.values())
        return cls._compiled(text, lambda: JinjaRenderer(sources, special_tokens), special_tokens)

    @classmethod
    def from_go(cls, source: str, start_token: str, special_tokens: JsonObject) -> "Template":
        """Takes one of Ollama's templates, which leave the start token out. Raises ValueError if it is bad."""
        from warmlm.chat.templates.go import GoRenderer

        def compile_source() -> Render:
            render = GoRenderer(source)
            return lambda messages, **variables: start_token + render(messages, **variables).removeprefix(start_token)

        template = cls._compiled(source, compile_source, special_tokens)
        if not template.traits.shows_user:
            raise ValueError("it fails, or leaves the user's message out")
        return template

    @classmethod
    def _compiled(cls, source: str, compile_source: Callable[[], Render], tokens: JsonObject) -> "Template":
        if not source.strip():
            raise ValueError("it is empty")
        if len(source) > MAX_SOURCE_LENGTH:
            raise ValueError(f"it has {len(source)} characters, and the limit is {MAX_SOURCE_LENGTH}")
        try:
            return cls(compile_source(), source, tokens)
        except Exception as error:  # The language's own errors, a limit, or nesting that is too deep for Python
            raise ValueError(one_line(error)) from None

    def with_source(self, source: str) -> "Template":
        """Returns a template that a request brought, with this model's special tokens."""
        try:
            return Template.from_jinja(source, self.special_tokens)
        except ValueError as error:
            raise RequestError(f"chat_template does not work: {error}", "chat_template") from None

    def apply(self, conversation: Conversation, *, generation_prompt: bool = True) -> str:
        """Returns the text of the prompt, for a client that asked for it."""
        return self.prompt_for(stable(conversation), generation_prompt=generation_prompt).text

    def prompt_for(self, conversation: Conversation, *, generation_prompt: bool = True) -> Rendered:
        """Renders the first shape of the conversation that the template takes."""
        reserved = _RESERVED & conversation.variables.keys()
        if reserved:
            raise RequestError(f"chat_template_kwargs can't set {min(reserved)}", "chat_template_kwargs")
        if conversation.continues:
            *earlier, last = conversation.messages
            marked = replace(conversation, messages=(*earlier, replace(last, content=last.content + _CUT)))
            text, found, _ = self._render(marked, generation_prompt=False).text.rpartition(_CUT)
            if not found:
                raise RequestError("the model's chat template drops the message that is to be continued", "messages")
            return Rendered(text, last.content)
        return self._render(conversation, generation_prompt=generation_prompt)

    def _render(self, conversation: Conversation, *, generation_prompt: bool) -> Rendered:
        refusal = ""
        try:
            variables = template_variables(conversation, self.traits)
            for shape in self._shapes(conversation):
                try:
                    rendered = self._render_shape(shape, variables, generation_prompt)
                except TemplateLimit:
                    raise
                except Exception as error:  # Templates raise all sorts.
                    refusal = refusal or one_line(error)
                    continue
                if shape.fallback:
                    log.warning("the chat template refused a request (%r), so %s", refusal, shape.fallback)
                return rendered
        except TemplateLimit as error:
            log.warning("the chat template was stopped: %s", error)
            raise RequestError(f"the model's chat template was stopped: {error}", "messages") from None
        raise RequestError(f"the model's chat template refused the messages: {refusal}", "messages")

    def _render_shape(self, shape: _Shape, variables: JsonObject, generation_prompt: bool) -> Rendered:
        render = partial(self.traits.convention.apply, tools=shape.tools, variables=variables)
        messages = reshaping.with_known_turns(list(shape.messages), self.traits)
        text = render(messages, generation_prompt=generation_prompt)
        if not generation_prompt:
            return Rendered(text, "")
        if len(messages) > _SHORT_HISTORY:
            # Some templates take quadratic time, so the generation prompt is found from the last exchange alone.
            with suppress(Exception):
                last = reshaping.last_exchange(messages)
                opening = _added(render(last, generation_prompt=True), render(last, generation_prompt=False))
                if text.endswith(opening):
                    return Rendered(text, opening)
        return Rendered(text, _added(text, render(messages, generation_prompt=False)))

    def _shapes(self, conversation: Conversation) -> Iterator[_Shape]:
        """Yields the shapes to try, the most faithful first. All keep the model's call format, and are cacheable."""
        traits = self.traits
        form = self.call_format
        history = reshaping.opened_by_user(list(reshaping.numbered(conversation.messages, form)), traits)
        tools = [tool for tool in conversation.tools if not tool.deferred]
        # Some templates list the tools only if the last message is the user's, so an agent loses them after a result.
        drops_tools = not traits.keeps_tools_after_result and bool(history) and history[-1].role == "tool"
        shown = tools if traits.shows_tools and not drops_tools else []
        next_step = ""
        if tools and conversation.schema is not None:
            schema = json.dumps(in_usual_order(conversation.schema), ensure_ascii=False)
            next_step = tool_text.NEXT_STEP_IN_JSON + schema

        def as_text(*, calls: bool, results: bool, definitions: bool) -> list[Message]:
            messages = tool_text.calls_as_text(history, form) if calls else history
            if results:
                messages = tool_text.results_as_text(messages, next_step or tool_text.NEXT_STEP)
            elif next_step:
                messages = tool_text.results_with_line(messages, next_step)
            if definitions:
                messages = tool_text.tools_as_text(messages, tools, form)
            return reshaping.with_known_roles(messages, traits)

        usual = as_text(calls=not traits.writes_calls, results=not traits.shows_results, definitions=not shown)
        yield _Shape(usual, shown)
        yield _Shape(reshaping.merged_neighbours(usual), shown)  # Many templates want the roles to alternate.
        if form is GENERIC:
            return
        accepted = [tool if accepts(traits.convention, [tool]) else tool_text.simplified(tool) for tool in shown]
        if accepted != shown:
            yield _Shape(usual, accepted, "it is shown simpler schemas for the tools")
        yield _Shape(reshaping.strict_exchanges(usual), accepted, "some messages are joined to their neighbours")
        plain = reshaping.merged_neighbours(as_text(calls=True, results=True, definitions=not shown))
        yield _Shape(plain, accepted, "past calls and results are written as text")
        if shown:
            plainest = reshaping.merged_neighbours(as_text(calls=True, results=True, definitions=True))
            yield _Shape(plainest, (), "the tools, past calls and results are written as text")


def _added(text: str, shorter: str) -> str:
    """Returns what follows the common prefix of a text and a shorter one."""
    return text[common_length(text, shorter) :]
