"""Makes a prompt from messages with a Go template, as Ollama does."""

from collections.abc import Sequence

from warmlm.chat.templates.go import data, turns
from warmlm.chat.templates.go.nodes import Run
from warmlm.chat.templates.go.parser import parse
from warmlm.chat.templates.go.values import Slice, Struct
from warmlm.chat.templates.limits import Meter
from warmlm.json_types import Json, JsonObject

_THINK_LEVELS = ("low", "medium", "high", "max")
# A short conversation with these marks shows what the template writes after a message.
_TEXT_END = "PROBE-TEXT-END"
_MESSAGE_END = "PROBE-MESSAGE-END"
_QUESTION = data.message({"role": "user", "content": "?"})
_FOLLOW_UP = data.message({"role": "user", "content": "?"})


class GoRenderer:
    """Renders messages with one template. Raises ValueError, with the line, for one that it can't run.

    `variables` holds the names of the fields and variables that the template reads, in lower case.
    """

    def __init__(self, source: str) -> None:
        self._body, self.variables = parse(source)
        if not self.variables & {"messages", "response"}:
            self._body += (turns.PRINT_RESPONSE,)
            self.variables |= {"response"}
        self._takes_messages = "messages" in self.variables
        self._last_turn = () if self._takes_messages else turns.up_to_response(self._body)

    def __call__(self, messages: list[JsonObject], *, add_generation_prompt: bool = True, **variables: Json) -> str:
        """Returns the prompt. Go templates have no `add_generation_prompt`, so it is applied to their output.

        Without it, the last message is closed as it would be in a longer history, and no reply is opened. With it,
        a last message from the assistant, which most templates leave open, is closed and a new reply is opened.
        """
        meter = Meter()
        settings = self._think_settings(variables)
        if self._takes_messages:
            settings["Tools"] = data.tool_list(variables.get("tools") or ())
        text = self._run(data.collated(messages), settings, Run(meter))
        if not messages or messages[-1].get("tool_calls"):
            return text
        role = messages[-1]["role"]
        if add_generation_prompt and role != "assistant":
            return text
        ending, closing = self._text_after(role, settings, meter)
        if text.endswith(ending):
            text = text.removesuffix(ending) + closing
        if add_generation_prompt:
            ending, closing = self._text_after("user", settings, meter)
            text += ending.removeprefix(closing)
        return text

    def _think_settings(self, variables: JsonObject) -> dict[str, Json]:
        """As in Ollama, a model whose template shows reasoning thinks unless the request says otherwise."""
        thinks = variables.get("enable_thinking")
        effort = variables.get("reasoning_effort")
        if effort not in (None, "none", *_THINK_LEVELS):
            raise ValueError(f"reasoning_effort must be none, {', '.join(_THINK_LEVELS)}")
        if thinks is None and (effort or "thinking" in self.variables):
            thinks = effort != "none"
        level = effort if effort in _THINK_LEVELS else "medium"
        return {"Think": bool(thinks), "ThinkLevel": level if thinks else "", "IsThinkSet": thinks is not None}

    def _run(self, messages: Sequence[Struct], settings: JsonObject, run: Run) -> str:
        if self._takes_messages:
            system = "\n\n".join(each.fields["Content"] for each in messages if each.fields["Role"] == "system")
            run.template(self._body, {"System": system, "Messages": Slice(messages), "Response": "", **settings})
        else:
            *earlier, last = turns.turns(messages)
            for turn in earlier:
                run.template(self._body, {**turn, **settings})
            run.template(self._last_turn, {**last, **settings})
        return "".join(run.pieces)

    def _text_after(self, role: str, settings: JsonObject, meter: Meter) -> tuple[str, str]:
        """Returns all that follows the text of a last message of this role, and what closes one that is not last."""
        marked = data.message({"role": role, "content": _TEXT_END})
        messages = [marked] if role == "user" else [_QUESTION, marked]
        ending = self._run(messages, settings, Run(meter)).partition(_TEXT_END)[2]
        if self._takes_messages:
            run = Run(meter, before_item=lambda item: _MESSAGE_END if item is _FOLLOW_UP else "")
            text = self._run([*messages, _FOLLOW_UP], settings, run)
        else:  # Such a template does not say where a question ends, so a reply's closing is tried for it too.
            run = Run(meter)
            run.template(self._body, {"System": "", "Prompt": "?", "Response": _TEXT_END, **settings})
            text = "".join(run.pieces) + _MESSAGE_END
        closing, found, _ = text.partition(_TEXT_END)[2].partition(_MESSAGE_END)
        if not found:
            return ending, ending
        return ending, closing if role == "assistant" or ending.startswith(closing) else ""
