"""Builds the content blocks of a reply, and the events that announce each step to a stream."""

from collections.abc import Iterator

from warmlm.api.exchange import in_deltas
from warmlm.api.recall import arguments_text, seal
from warmlm.inference.events import Call
from warmlm.json_types import Json, JsonObject

StreamEvents = Iterator[JsonObject]


class Blocks:
    """The content of one reply. At most one block is open, and it is the last."""

    def __init__(self, *, shows_thinking: bool) -> None:
        """Thinking that is not shown goes into its block's signature, so that it comes back with the next request."""
        self.content: list[dict[str, Json]] = []
        self._shows_thinking = shows_thinking
        self._open_type: str | None = None
        self._pieces: list[str] = []  # of the open block's text

    def add_text(self, text: str) -> StreamEvents:
        if self._open_type != "text":
            yield from self._open({"type": "text", "text": "", "citations": None})
        self._pieces.append(text)
        yield self._delta(type="text_delta", text=text)

    def add_thinking(self, text: str) -> StreamEvents:
        if self._open_type != "thinking":
            yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
        self._pieces.append(text)
        if self._shows_thinking:
            yield self._delta(type="thinking_delta", thinking=text)

    def add_call(self, call: Call, call_id: str) -> StreamEvents:
        block = {"type": "tool_use", "id": call_id, "name": call.name, "input": {}, "caller": {"type": "direct"}}
        yield from self._open(block)
        self.content[-1]["input"] = call.arguments
        for piece in in_deltas(arguments_text(call.arguments)):
            yield self._delta(type="input_json_delta", partial_json=piece)

    def close(self) -> StreamEvents:
        """End the open block, if there is one."""
        if self._open_type is None:
            return
        block = self.content[-1]
        text = "".join(self._pieces)
        if self._open_type == "text":
            block["text"] = text
        elif self._open_type == "thinking":
            block.update({"thinking": text} if self._shows_thinking else {"signature": seal(text)})
            yield self._delta(type="signature_delta", signature=block["signature"])
        self._open_type = None
        yield {"type": "content_block_stop", "index": len(self.content) - 1}

    def _open(self, block: JsonObject) -> StreamEvents:
        yield from self.close()
        yield {"type": "content_block_start", "index": len(self.content), "content_block": block}
        self.content.append(dict(block))
        self._open_type = block["type"]
        self._pieces = []

    def _delta(self, **delta: Json) -> JsonObject:
        return {"type": "content_block_delta", "index": len(self.content) - 1, "delta": delta}
