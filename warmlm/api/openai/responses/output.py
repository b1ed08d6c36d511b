"""Builds the output items of a response, and the events that announce each step to a stream."""

from collections.abc import Iterator, Sequence

from warmlm.api.exchange import in_deltas
from warmlm.api.openai.exchange import token_logprobs
from warmlm.api.openai.responses.client_tools import CLIENT_TOOLS
from warmlm.api.openai.responses.store import output_item_id
from warmlm.api.openai.responses.tools import OfferedTool
from warmlm.api.recall import arguments_text, seal
from warmlm.chat.vocabulary import Vocabulary
from warmlm.inference.events import Call, Logprob
from warmlm.json_types import Json, JsonObject

# Each must be encoded before the next is asked for, since the items in it go on changing.
StreamEvents = Iterator[JsonObject]


class Output:
    """The output of one response. At most one item is in progress, and it is the last."""

    def __init__(self, response_id: str, vocabulary: Vocabulary, *, seals_reasoning: bool) -> None:
        self.items: list[dict[str, Json]] = []
        self._response_id = response_id
        self._vocabulary = vocabulary
        self._seals_reasoning = seals_reasoning
        # What has arrived for the item in progress.
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] = []

    def add_text(self, text: str, logprobs: Sequence[Logprob]) -> StreamEvents:
        if self._type_in_progress() != "message":
            yield from self._open("msg_", {"type": "message", "role": "assistant", "content": []})
            yield self._open_part({"type": "output_text", "text": "", "annotations": [], "logprobs": []})
        self._pieces.append(text)
        self._logprobs += logprobs
        spelled: object = token_logprobs(self._vocabulary, logprobs) if logprobs else []
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=spelled)

    def add_reasoning(self, text: str) -> StreamEvents:
        if self._type_in_progress() != "reasoning":
            yield from self._open("rs_", {"type": "reasoning", "summary": [], "content": []})
            yield self._open_part({"type": "reasoning_text", "text": ""})
        self._pieces.append(text)
        yield self._event("reasoning_text.delta", content_index=0, delta=text)

    def add_call(self, call: Call, call_id: str, offered: OfferedTool | None) -> StreamEvents:
        """Add a call as the type of item that its tool has. `offered` is None for a tool that the model made up."""
        if offered and offered.kind in CLIENT_TOOLS:
            item = {"call_id": call_id, **CLIENT_TOOLS[offered.kind].to_item(call.arguments)}
            if offered.kind == "tool_search":
                item["execution"] = "client"
            yield from self._open("tc_", item)
        else:
            yield from self._stream_call(call, call_id, offered)
        yield from self.close("completed")

    def close(self, status: str) -> StreamEvents:
        """End the item in progress, if there is one."""
        if self._type_in_progress() is None:
            return
        item = self.items[-1]
        if "content" in item:
            yield from self._close_part(item)
        item["status"] = status
        yield {"type": "response.output_item.done", "output_index": len(self.items) - 1, "item": item}

    def _stream_call(self, call: Call, call_id: str, offered: OfferedTool | None) -> StreamEvents:
        names = {"name": offered.name if offered else call.name}
        if offered and offered.namespace:
            names["namespace"] = offered.namespace
        is_custom = offered is not None and offered.kind == "custom"
        kind = "custom_tool_call" if is_custom else "function_call"
        field = "input" if is_custom else "arguments"
        free_text = call.arguments.get("input")
        text = free_text if is_custom and isinstance(free_text, str) else arguments_text(call.arguments)

        yield from self._open("fc_", {"type": kind, "call_id": call_id, **names, field: ""})
        for piece in in_deltas(text):
            yield self._event(f"{kind}_{field}.delta", delta=piece)
        self.items[-1][field] = text
        yield self._event(f"{kind}_{field}.done", name=names["name"], **{field: text})

    def _type_in_progress(self) -> str | None:
        if self.items and self.items[-1]["status"] == "in_progress":
            return str(self.items[-1]["type"])
        return None

    def _open(self, id_prefix: str, item: JsonObject) -> StreamEvents:
        yield from self.close("completed")
        index = len(self.items)
        self.items.append({"id": output_item_id(id_prefix, self._response_id, index), **item, "status": "in_progress"})
        yield {"type": "response.output_item.added", "output_index": index, "item": self.items[-1]}

    def _open_part(self, part: JsonObject) -> JsonObject:
        self._pieces = []
        self._logprobs = []
        self.items[-1]["content"].append(part)
        return self._event("content_part.added", content_index=0, part=part)

    def _close_part(self, item: dict[str, Json]) -> StreamEvents:
        whole: dict[str, Json] = {"text": "".join(self._pieces)}
        if item["type"] == "message":
            whole["logprobs"] = token_logprobs(self._vocabulary, self._logprobs) if self._logprobs else []
        elif self._seals_reasoning:
            item["encrypted_content"] = seal(whole["text"])
        part = item["content"][0]
        part.update(whole)
        yield self._event(f"{part['type']}.done", content_index=0, **whole)
        yield self._event("content_part.done", content_index=0, part=part)

    def _event(self, kind: str, **more: Json) -> JsonObject:
        """Return an event about the item in progress."""
        index = len(self.items) - 1
        return {"type": f"response.{kind}", "item_id": self.items[index]["id"], "output_index": index, **more}
