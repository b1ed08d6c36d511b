"""Works out whether a prompt ends inside reasoning or content, which decides how its reply is parsed."""

from collections.abc import Sequence

from warmlm.chat.formats.description import ReasoningFormat
from warmlm.chat.messages import Conversation
from warmlm.chat.reply import Place, ReplyFormat
from warmlm.chat.templates.template import FALLBACK, FALLBACK_STOPS, Rendered, Template


def open_reply(
    conversation: Conversation, rendered: Rendered, template: Template, formats: Sequence[ReasoningFormat]
) -> tuple[Rendered, ReplyFormat]:
    """Returns the prompt, with reasoning closed if the request turned it off, and the format of its reply."""
    opened = [each for each in formats if _ends_in_reasoning(rendered, each)]
    reasoning = next(iter(opened or formats), None)
    begins_in: Place = "start"
    if opened and conversation.variables.get("enable_thinking") is False and not conversation.continues:
        end = opened[0].end
        closing = f"\n{end}\n\n" if rendered.text.endswith("\n") else end
        rendered = Rendered(rendered.text + closing, rendered.opening + closing)
        begins_in = "content"
    elif opened:
        begins_in = "thinking"
    elif conversation.continues or (reasoning and not reasoning.hint and reasoning.end in rendered.opening):
        begins_in = "content"
    calls = template.call_format
    ignored = (*(reasoning.ignored if reasoning else ()), *calls.ignored)
    # Some prompts end with a marker that opens both calls and text.
    is_opened = bool(ignored and calls.start) and not conversation.continues and rendered.text.endswith(calls.start)
    return rendered, ReplyFormat(
        reasoning=reasoning,
        begins_in=begins_in,
        opened_with=calls.start if is_opened else "",
        ignored=ignored,
        stops=FALLBACK_STOPS if template.source == FALLBACK else (),
        calls=calls if conversation.tools else None,
        tools=conversation.tools,
        parallel_calls=conversation.parallel_calls,
        only_calls=bool(conversation.must_call) or conversation.schema is not None,
        json_content=conversation.schema is not None,
    )


def _ends_in_reasoning(rendered: Rendered, reasoning: ReasoningFormat) -> bool:
    is_open = rendered.opening.rfind(reasoning.start) > rendered.opening.rfind(reasoning.end)
    # Some templates ignore add_generation_prompt, so `opening` is empty and only the text's end can tell.
    return is_open or (not rendered.opening and rendered.text.rstrip().endswith(reasoning.start))
