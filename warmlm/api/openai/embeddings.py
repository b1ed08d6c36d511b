"""POST /v1/embeddings."""

import base64
from typing import Any

from warmlm.api.parse.fields import Fields
from warmlm.chat.prompt import Prompt
from warmlm.errors import ContextOverflow, RequestError
from warmlm.httpcore.json_body import dump_json
from warmlm.inference.events import Embedding, Event, Usage
from warmlm.inference.request import EmbedRequest, Request
from warmlm.inference.served import ServedModel

MAX_INPUTS = 2048
_NO_IDS = (
    "must be text: token ids from a client are another tokenizer's. "
    "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


class EmbeddingExchange:
    def __init__(self, fields: Fields, served: ServedModel) -> None:
        if not (recipe := served.embedding):
            raise RequestError(f"{served.name} does not make embeddings; start warmlm with --embedding-model", "model")
        self._name, self._packs = (
            recipe.name,
            fields.one_of("encoding_format", ("float", "base64"), "float") == "base64",
        )
        dimensions, prompts = fields.integer("dimensions", 1, recipe.size), []
        for name, text in _read_inputs(fields).items():
            try:
                prompts.append(Prompt(recipe.tokens_of(text, name)))
            except ContextOverflow as error:
                message = f"{name} is too long: {error.tokens} tokens > {error.maximum} maximum; split it"
                raise RequestError(message, name, code=error.code) from None
        self.request: Request = EmbedRequest(tuple(prompts), dimensions)

    def whole(self, events: list[Event]) -> bytes:
        """Encoded a vector at a time: all at once would hold the GIL, and stall a stream, for up to a second."""
        vectors, usage = {each.choice: each.vector for each in events if isinstance(each, Embedding)}, events[-1]
        assert isinstance(usage, Usage)
        data = b",".join(
            dump_json({"object": "embedding", "index": index, "embedding": self._spelled(vectors[index])})
            for index in sorted(vectors)
        )
        counts = dump_json(dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens))
        return b'{"object":"list","data":[%s],"model":%s,"usage":%s}' % (data, dump_json(self._name), counts)

    def _spelled(self, vector: Any) -> Any:
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._packs else vector.tolist()


def _read_inputs(fields: Fields) -> dict[str, str]:
    """By the name that an error gives each."""
    if isinstance(value := fields.get("input"), str):
        return {"input": value}
    if not isinstance(value, list) or not value:
        fields.invalid("input", "a string or a list of strings")
    if type(value[0]) in (int, list):
        fields.refuse("input", _NO_IDS)
    if len(value) > MAX_INPUTS:
        fields.refuse("input", f"may have {MAX_INPUTS} members at most, got {len(value)}")
    members = Fields({f"input[{index}]": each for index, each in enumerate(value)})
    return {name: members.required_string(name) for name in members.values}
