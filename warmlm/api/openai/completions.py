"""POST /v1/completions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from warmlm.api.openai.exchange import OpenAIExchange
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.options import MAX_TOP_LOGPROBS, read_request, refuse_lacking
from warmlm.chat.prompt import Prompt
from warmlm.inference.events import Event, Finish, Logprob, PromptScores, Text
from warmlm.inference.served import ServedModel

MAX_CHOICES = 2048  # prompts times n
_LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionExchange(OpenAIExchange):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    default_cap: int | None = None

    def __init__(self, fields: Fields, served: ServedModel) -> None:
        super().__init__(fields, served)
        refuse_lacking(fields)
        request = read_request(fields, served, [])
        for name in ("tools", "response_format"):
            if fields.get(name) not in (None, [], {"type": "text"}):
                fields.refuse(name, "needs messages; send it to /v1/chat/completions")
        if (fields.integer("best_of", 1) or 1) > request.n:
            fields.refuse("best_of", "above n is not supported; ask for n choices with logprobs, and pick one")
        given = _read_prompts(fields, served.token_count, MAX_CHOICES // request.n)
        echo, top = (
            fields.flag("echo"),
            fields.integer("logprobs", 0, MAX_TOP_LOGPROBS) if fields.get("logprobs") is not False else None,
        )
        caps = [cap for name in ("max_completion_tokens", "max_tokens") if (cap := fields.integer(name, 0)) is not None]
        self.request = replace(
            request,
            prompts=tuple(self.prompt_for(each, served) for each in given),
            max_tokens=caps[0] if caps else self.default_cap,
            top_logprobs=top,
            score_prompt=echo and top is not None,
        )
        self._echoes = (
            [each if isinstance(each, str) else self._vocabulary.decode(each) for each in given] if echo else []
        )
        self._offsets = [0] * len(self.choices)

    def prompt_for(self, given: str | list[int], served: ServedModel) -> Prompt:
        return served.prompter.text(given)

    def opening(self) -> Iterator[bytes]:
        for choice in self.choices if self._echoes and not self.request.score_prompt else ():
            yield self.chunk([self.silence(choice) | {"text": self._echo(choice)}])

    def silence(self, choice: int) -> dict[str, Any]:
        return {"index": choice, "text": "", "logprobs": None, "finish_reason": None}

    def delta(self, event: Event) -> dict[str, Any] | None:
        match event:
            case PromptScores(choice, logprobs):
                first = self.request.prompts[choice // self.request.n].tokens[0]
                return self.silence(choice) | {
                    "text": self._echo(choice),
                    "logprobs": self._logprobs(choice, [first, *logprobs]),
                }
            case Text(choice, text, logprobs):
                return self.silence(choice) | {"text": text, "logprobs": self._logprobs(choice, list(logprobs))}
            case Finish(choice, reason):
                return self.silence(choice) | {"finish_reason": reason}
        return None

    def collect(self, choice: int, events: list[Event]) -> dict[str, Any]:
        deltas = [delta for event in events if (delta := self.delta(event))]
        scored = [delta["logprobs"] for delta in deltas if delta["logprobs"]]
        logprobs = {name: [value for each in scored for value in each[name]] for name in _LOGPROB_LISTS}
        echo = self._echo(choice) if self._echoes and not self.request.score_prompt else ""
        return deltas[-1] | {
            "text": echo + "".join(delta["text"] for delta in deltas),
            "logprobs": None if self.request.top_logprobs is None else logprobs,
        }

    def _echo(self, choice: int) -> str:
        return self._echoes[choice // self.request.n]

    def _logprobs(self, choice: int, entries: list[int | Logprob]) -> dict[str, Any] | None:
        """A bare id is a prompt's first token, which has no probability."""
        if self.request.top_logprobs is None:
            return None
        label, rows = self._vocabulary.label_of, []
        for entry in entries:
            token = entry if isinstance(entry, int) else entry.token
            value = None if isinstance(entry, int) else entry.value
            top = (
                None if isinstance(entry, int) else {label(each): score for each, score in (*entry.top, (token, value))}
            )
            rows.append((label(token), value, top, self._offsets[choice]))
            # Each character is counted at its first byte.
            self._offsets[choice] += sum(byte >> 6 != 2 for byte in self._vocabulary.bytes_of(token))
        return {name: [row[index] for row in rows] for index, name in enumerate(_LOGPROB_LISTS)}


def _read_prompts(fields: Fields, token_count: int, limit: int) -> list[str | list[int]]:
    value = fields.get("prompt")
    prompts = value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
    if not all(isinstance(each, str) or (isinstance(each, list) and each) for each in prompts):
        fields.invalid("prompt", "a string, a list of token ids, or a list of either")
    if len(prompts) > limit:
        fields.refuse("prompt", f"has {len(prompts)} prompts, and prompts times n may be {MAX_CHOICES} at most")
    return [each if isinstance(each, str) else fields.token_ids("prompt", each, token_count) for each in prompts]
