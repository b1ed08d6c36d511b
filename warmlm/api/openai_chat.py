"""POST /v1/chat/completions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

from warmlm.api.content import read_arguments, read_text
from warmlm.api.fields import Fields
from warmlm.api.openai import OpenAIExchange
from warmlm.api.options import MAX_MESSAGES, MAX_PARTS, MAX_TOP_LOGPROBS, read_request, refuse_lacking
from warmlm.chat.messages import Conversation, Message, Role, ToolCall
from warmlm.inference.host import Served
from warmlm.inference.request import Event, Finish, Logprob, Reasoning, Text

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_conversation(fields: Fields) -> Conversation:
    messages = tuple(map(_read_message, fields.objects("messages", MAX_MESSAGES)))
    if not messages:
        fields.invalid("messages", "a list of at least one message")
    if fields.get("tools") and fields.get("tool_choice") != "none":
        fields.refuse("tools", "is not supported")
    if fields.object("response_format").get("type") not in (None, "text"):
        fields.refuse("response_format", "is not supported")
    variables = dict(fields.object("chat_template_kwargs").values)
    return Conversation(messages, variables)


def _read_message(fields: Fields) -> Message:
    calls = []
    for call in fields.objects("tool_calls", MAX_PARTS):
        function = call.object("function", required=True)
        calls.append(
            ToolCall(call.string("id") or "", function.required_string("name"), read_arguments(function, "arguments"))
        )
    return Message(
        cast(Role, fields.one_of("role", _ROLES)),
        read_text(fields, "content"),
        fields.string("name"),
        fields.string("reasoning_content") or fields.string("reasoning"),
        tuple(calls),
        fields.string("tool_call_id"),
    )


class ChatExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Fields, served: Served) -> None:
        super().__init__(fields, served)
        refuse_lacking(fields)
        top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
        if top and not fields.flag("logprobs"):
            fields.refuse("top_logprobs", "needs logprobs to be true")
        caps = [fields.integer(name, 1) for name in ("max_completion_tokens", "max_tokens")]
        request = read_request(fields, served, [served.prompter.chat(read_conversation(fields))])
        self.request = replace(
            request, max_tokens=caps[0] or caps[1], top_logprobs=(top or 0) if fields.flag("logprobs") else None
        )

    def opening(self) -> Iterator[bytes]:
        for choice in self.choices:
            yield self.chunk([self.silence(choice) | {"delta": {"role": "assistant", "content": ""}}])

    def silence(self, choice: int) -> dict[str, Any]:
        return {"index": choice, "delta": {}, "logprobs": None, "finish_reason": None}

    def delta(self, event: Event) -> dict[str, Any] | None:
        match event:
            case Text(choice, text, logprobs):
                return self.silence(choice) | {"delta": {"content": text}, "logprobs": self._logprobs(logprobs)}
            case Reasoning(choice, text):
                return self.silence(choice) | {"delta": {"reasoning_content": text}}
            case Finish(choice, reason):
                return self.silence(choice) | {"finish_reason": reason}
        return None

    def collect(self, choice: int, events: list[Event]) -> dict[str, Any]:
        texts = [event for event in events if isinstance(event, Text)]
        message: dict[str, Any] = {
            "role": "assistant",
            "content": "".join(each.text for each in texts),
            "refusal": None,
        }
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning_content"] = reasoning
        return {
            "index": choice,
            "message": message,
            "logprobs": self._logprobs(logprob for each in texts for logprob in each.logprobs),
            "finish_reason": next(event.reason for event in events if isinstance(event, Finish)),
        }

    def _logprobs(self, logprobs: Iterable[Logprob]) -> dict[str, Any] | None:
        if self.request.top_logprobs is None:
            return None

        def entry(token: int, value: float) -> dict[str, Any]:
            return {
                "token": self._vocabulary.label_of(token),
                "logprob": value,
                "bytes": list(self._vocabulary.bytes_of(token)),
            }

        content = [
            entry(each.token, each.value) | {"top_logprobs": [entry(*top) for top in each.top]} for each in logprobs
        ]
        return {"content": content, "refusal": None}
