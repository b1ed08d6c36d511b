"""Translates a reply's parts into the output items of a response, and its updates into a stream's events."""

from collections.abc import Iterator

from warmlm.api.openai.exchange import token_logprobs
from warmlm.api.openai.responses.client_tools import CLIENT_TOOLS
from warmlm.api.openai.responses.store import output_item_id
from warmlm.api.openai.responses.tools import Toolbox
from warmlm.api.pipeline.exchange import arguments_text, in_deltas
from warmlm.api.pipeline.recall import seal
from warmlm.api.pipeline.reply import CallPart, Choice, Part, PartEnd, PartStart, Passage, Update
from warmlm.chat.vocabulary import Vocabulary
from warmlm.inference.events import Reasoning, Text
from warmlm.json_types import Json, JsonObject

# The types of call whose arguments are streamed as text, and the field that holds the text.
_STREAMED_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}


class Output:
    """The output of one response, which has one item for each part of the reply."""

    def __init__(self, response_id: str, vocabulary: Vocabulary, toolbox: Toolbox, *, seals_reasoning: bool) -> None:
        self._response_id = response_id
        self._vocabulary = vocabulary
        self._toolbox = toolbox
        self._seals_reasoning = seals_reasoning

    def items(self, choice: Choice) -> list[JsonObject]:
        return [self._item(index, part) for index, part in enumerate(choice.parts)]

    def events(self, update: Update, choice: Choice) -> Iterator[JsonObject]:
        """Yield the stream's events for an update of the choice's content."""
        last = len(choice.parts) - 1
        match update:
            case PartStart(index=index, part=Passage() as passage):
                item = self._item(index, passage)
                yield _item_event("added", index, item | {"content": []})
                yield _event("content_part.added", index, item["id"], content_index=0, part=item["content"][0])
            case PartStart(index=index, part=call):
                yield from _call_events(index, self._item(index, call))
            case Text(text=text, logprobs=logprobs):
                delta = {"delta": text, "logprobs": token_logprobs(self._vocabulary, logprobs)}
                yield _event("output_text.delta", last, self._id("msg_", last), content_index=0, **delta)
            case Reasoning(text=text):
                yield _event("reasoning_text.delta", last, self._id("rs_", last), content_index=0, delta=text)
            case PartEnd(index=index, part=part):
                item = self._item(index, part)
                for content in item.get("content", ()):
                    whole = {name: content[name] for name in ("text", "logprobs") if name in content}
                    yield _event(f"{content['type']}.done", index, item["id"], content_index=0, **whole)
                    yield _event("content_part.done", index, item["id"], content_index=0, part=content)
                yield _item_event("done", index, item)

    def _item(self, index: int, part: Part) -> JsonObject:
        if isinstance(part, CallPart):
            return {**self._call_item(index, part), "status": "completed"}
        is_open = part.status == "in_progress"  # Its text is then sent only in deltas.
        text = "" if is_open else part.text
        if part.is_reasoning:
            item: JsonObject = {"id": self._id("rs_", index), "type": "reasoning", "summary": []}
            content: JsonObject = {"type": "reasoning_text", "text": text}
            if self._seals_reasoning and not is_open:
                item["encrypted_content"] = seal(text)
        else:
            item = {"id": self._id("msg_", index), "type": "message", "role": "assistant"}
            logprobs = token_logprobs(self._vocabulary, [] if is_open else part.logprobs)
            content = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        return {**item, "content": [content], "status": part.status}

    def _call_item(self, index: int, call: CallPart) -> JsonObject:
        """Give a call the type of item that its tool has. A tool that the model made up counts as a function."""
        offered = self._toolbox.find(call.name)
        if offered and offered.kind in CLIENT_TOOLS:
            execution = {"execution": "client"} if offered.kind == "tool_search" else {}
            fields = CLIENT_TOOLS[offered.kind].to_item(call.arguments)
            return {"id": self._id("tc_", index), "call_id": call.id, **fields, **execution}
        is_custom = offered is not None and offered.kind == "custom"
        kind = "custom_tool_call" if is_custom else "function_call"
        item = {"id": self._id("fc_", index), "type": kind, "call_id": call.id}
        item["name"] = offered.name if offered else call.name
        if offered and offered.namespace:
            item["namespace"] = offered.namespace
        free_text = call.arguments.get("input")
        text = free_text if is_custom and isinstance(free_text, str) else arguments_text(call.arguments)
        return {**item, _STREAMED_CALLS[kind]: text}

    def _id(self, prefix: str, index: int) -> str:
        return output_item_id(prefix, self._response_id, index)


def _call_events(index: int, item: JsonObject) -> Iterator[JsonObject]:
    field = _STREAMED_CALLS.get(item["type"])
    yield _item_event("added", index, item | {"status": "in_progress"} | ({field: ""} if field else {}))
    if field:
        for piece in in_deltas(item[field]):
            yield _event(f"{item['type']}_{field}.delta", index, item["id"], delta=piece)
        yield _event(f"{item['type']}_{field}.done", index, item["id"], name=item["name"], **{field: item[field]})


def _item_event(step: str, index: int, item: JsonObject) -> JsonObject:
    return {"type": f"response.output_item.{step}", "output_index": index, "item": item}


def _event(kind: str, index: int, item_id: str, **more: Json) -> JsonObject:
    return {"type": f"response.{kind}", "item_id": item_id, "output_index": index, **more}
