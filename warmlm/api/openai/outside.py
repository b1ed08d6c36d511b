"""Answers POST /v1/completions in front of an outside engine, as that protocol's own clients expect it."""

import time

from warmlm.api.exchange import final_usage
from warmlm.api.openai.completions import CompletionExchange, GivenPrompt
from warmlm.api.parse.fields import Fields
from warmlm.chat.messages import Conversation, Message
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.events import Event
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json


class OutsideCompletionExchange(CompletionExchange):
    """Puts a string prompt through the chat template, and adds that protocol's fields to the reply."""

    default_cap = 50

    def __init__(self, fields: Fields, served: LoadedModel) -> None:
        self._started = time.perf_counter()
        system = fields.string("system")
        self._system = (Message("system", system),) if system else ()
        super().__init__(fields, served)

    def prompt_for(self, given: GivenPrompt, served: LoadedModel, truncate: bool) -> Prompt:
        if self._suffix or not isinstance(given, str):
            return super().prompt_for(given, served, truncate)
        return served.prompter.chat(Conversation((*self._system, Message("user", given)), truncate=truncate))

    def whole(self, events: list[Event]) -> dict[str, Json]:
        reply = super().whole(events)
        usage = final_usage(events)
        return reply | {
            "text": reply["choices"][0]["text"],
            "output_tokens": list(usage.output),
            "prompt_tokens": usage.prompt_tokens,
            "gen_tokens": usage.completion_tokens,
            "prefill_tps": usage.prefill_tps,
            "decode_tps": usage.decode_tps,
            "elapsed_s": round(time.perf_counter() - self._started, 3),
        }
