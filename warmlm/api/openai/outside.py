"""POST /v1/completions in front of an outside engine, as that protocol's own clients expect it."""

import time
from typing import Any

from warmlm.api.openai.completions import CompletionExchange
from warmlm.api.parse.fields import Fields
from warmlm.chat.messages import Conversation, Message
from warmlm.chat.prompt import Prompt
from warmlm.inference.events import Event, Usage
from warmlm.inference.served import ServedModel


class SocketCompletionExchange(CompletionExchange):
    default_cap = 50

    def __init__(self, fields: Fields, served: ServedModel) -> None:
        self._started = time.perf_counter()
        self._system = [Message("system", text)] if (text := fields.string("system")) else []
        super().__init__(fields, served)

    def prompt_for(self, given: str | list[int], served: ServedModel) -> Prompt:
        if not isinstance(given, str):
            return super().prompt_for(given, served)
        return served.prompter.chat(Conversation((*self._system, Message("user", given))))

    def whole(self, events: list[Event]) -> dict[str, Any]:
        reply, usage = super().whole(events), events[-1]
        assert isinstance(usage, Usage)
        return reply | {
            "text": reply["choices"][0]["text"],
            "output_tokens": list(usage.output),
            "prompt_tokens": usage.prompt_tokens,
            "gen_tokens": usage.completion_tokens,
            "prefill_tps": usage.prefill_tps,
            "decode_tps": usage.decode_tps,
            "elapsed_s": round(time.perf_counter() - self._started, 3),
        }


def completion_exchange(fields: Fields, served: ServedModel) -> CompletionExchange:
    return (SocketCompletionExchange if served.mode == "socket" else CompletionExchange)(fields, served)
