"""Translates what a request says about reasoning into the variables of one template."""

import logging
from collections.abc import Sequence

from warmlm.chat.formats.reasoning import reasoning_formats
from warmlm.chat.messages import Conversation
from warmlm.chat.templates.traits import Traits, accepts
from warmlm.json_types import Json, JsonObject

log = logging.getLogger(__name__)

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NO_EFFORT = "no_think"  # Hunyuan's word for `none`
# A template that drops past reasoning changes the prompt of a turn that is in the cache. These tell it not to.
_KEEP_REASONING = {
    "preserve_thinking": True,
    "preserved_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
    "think_render_option": "all",
}
_NO_THINKING = {"thinking_budget": 0, "thinking_mode": "disabled"}


def template_variables(conversation: Conversation, traits: Traits) -> JsonObject:
    """Returns the request's variables, plus their equivalents under this template's own names."""
    stated = dict(conversation.variables)
    implied: dict[str, Json] = {}
    if any(message.reasoning for message in conversation.messages):
        implied.update(_named_in(traits.sample, _KEEP_REASONING))
    thinks = stated.get("enable_thinking")
    if isinstance(thinks, bool) and traits.has_thinking_switch:
        implied["thinking"] = thinks
    if thinks is False and "enable_thinking" not in traits.sample:
        implied.update(_named_in(traits.sample, _NO_THINKING))
    effort = stated.pop("reasoning_effort", None)
    if isinstance(effort, str):
        implied.update(_effort_variable(effort, traits))
    elif effort is not None:
        stated["reasoning_effort"] = effort
    return {**implied, **stated}


def _named_in(source: str, variables: JsonObject) -> JsonObject:
    return {name: value for name, value in variables.items() if name in source}


def _effort_variable(effort: str, traits: Traits) -> JsonObject:
    """Returns the nearest effort that the template takes, or nothing, which leaves the template its default."""
    has_own_name = "thinking_effort" in traits.sample and "reasoning_effort" not in traits.sample
    name = "thinking_effort" if has_own_name else "reasoning_effort"
    known = [word for each in reasoning_formats(traits.sample, ()) for word in each.efforts]
    for candidate in _nearest_first(effort):
        if (candidate in known or not known) and accepts(traits.convention, variables={name: candidate}):
            if candidate != effort:
                log.info("the chat template does not know the effort %.40r, so it gets %r", effort, candidate)
            return {name: candidate}
    log.info("the chat template does not know the effort %.40r, so it uses its default", effort)
    return {}


def _nearest_first(effort: str) -> Sequence[str]:
    if effort not in _EFFORTS:
        return [effort]
    if effort == "none":
        return [effort, _NO_EFFORT, *_EFFORTS[1:]]
    rank = _EFFORTS.index(effort)
    # Of two efforts that are equally near, the higher comes first.
    return sorted(_EFFORTS[:0:-1], key=lambda each: abs(_EFFORTS.index(each) - rank))
