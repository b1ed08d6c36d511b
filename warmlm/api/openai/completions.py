"""Answers POST /v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from warmlm.api.lazy_json import LazyList
from warmlm.api.openai.exchange import OpenAIExchange
from warmlm.api.parse.field_table import refuse_unsupported
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.infill import infill_prompt
from warmlm.api.parse.options import (
    MAX_TOP_LOGPROBS,
    read_request,
    read_token_cap,
    read_truncate,
    suggesting_truncation,
)
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.events import Event, Finish, Logprob, PromptScores, Text
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import Json, JsonObject

MAX_CHOICES = 2048  # prompts times n

GivenPrompt = str | list[int]


class CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    default_cap: int | None = None

    def __init__(self, fields: Fields, served: LoadedModel) -> None:
        super().__init__(fields, served)
        refuse_unsupported("completions", fields)
        request = read_request(fields, served)
        if (fields.integer("best_of", 1) or 1) > request.n:
            fields.refuse("best_of", "above n is not supported; ask for n choices with logprobs, and pick one")
        given = _read_prompts(fields, served.token_count, MAX_CHOICES // request.n)
        echo = fields.flag("echo")
        self._suffix = fields.string("suffix")
        if self._suffix and echo:
            fields.refuse("echo", "can't be used with suffix, since the model then reads the text out of order")
        top_logprobs = None if fields.get("logprobs") is False else fields.integer("logprobs", 0, MAX_TOP_LOGPROBS)
        cap = read_token_cap(fields, self.default_cap)
        truncate = read_truncate(fields, served)
        with suggesting_truncation(truncate):
            prompts = tuple(self.prompt_for(prompt, served, truncate) for prompt in given)
        self.request = replace(
            request,
            prompts=prompts,
            max_tokens=cap,
            top_logprobs=top_logprobs,
            score_prompt=echo and top_logprobs is not None,
        )
        self._echoes = [self._text_of(*pair) if echo else "" for pair in zip(given, prompts, strict=True)]
        # Where each choice's next token starts in its text, in characters.
        starts = [self._start_offset(*pair) for pair in zip(prompts, self._echoes, strict=True)]
        self._offsets = [start for start in starts for _ in range(request.n)]

    def prompt_for(self, given: GivenPrompt, served: LoadedModel, truncate: bool) -> Prompt:
        """Turn one of the request's prompts into tokens."""
        if not self._suffix:
            return served.prompter.text(given, truncate=truncate)
        prefix = given if isinstance(given, str) else self._vocabulary.decode(given)
        return infill_prompt(served.prompter, prefix, self._suffix, truncate=truncate)

    def opening(self) -> Iterator[bytes]:
        if self.request.score_prompt:  # The prompt is then echoed with its scores.
            return
        for choice in range(self.request.choices):
            if self._echo(choice):
                yield self.chunk([self.empty_delta(choice) | {"text": self._echo(choice)}])

    def empty_delta(self, choice: int) -> dict[str, Json]:
        return {"index": choice, "text": "", "logprobs": None, "finish_reason": None}

    def delta(self, event: Event) -> JsonObject | None:
        match event:
            case PromptScores(choice):
                text = self._echo(choice)
            case Text(choice):
                text = event.text
            case Finish(choice, reason):
                return self.empty_delta(choice) | {"finish_reason": reason}
            case _:
                return None
        return self.empty_delta(choice) | {"text": text, "logprobs": self._logprobs(choice, [event])}

    def whole_choice(self, choice: int, events: list[Event]) -> JsonObject:
        text = "".join(event.text for event in events if isinstance(event, Text))
        return {
            "index": choice,
            "text": self._echo(choice) + text,
            "logprobs": self._logprobs(choice, events),
            "finish_reason": next(event.reason for event in events if isinstance(event, Finish)),
        }

    def _text_of(self, given: GivenPrompt, prompt: Prompt) -> str:
        if prompt.dropped_tokens:
            return self._vocabulary.decode(prompt.tokens)
        return given if isinstance(given, str) else self._vocabulary.decode(given)

    def _start_offset(self, prompt: Prompt, echo: str) -> int:
        """Return the offset of a prompt's first token.

        It is negative if the tokenizer put something before the text: a start token, or SentencePiece's space.
        """
        if not self.request.score_prompt:
            return 0
        return min(0, len(echo) - sum(map(self._characters_in, prompt.tokens)))

    def _echo(self, choice: int) -> str:
        return self._echoes[choice // self.request.n]

    def _logprobs(self, choice: int, events: Sequence[Event]) -> JsonObject | None:
        """Spell the log-probabilities of a choice's next events as the four lists that this route has."""
        if self.request.top_logprobs is None:
            return None
        tokens: list[int] = []
        scores: list[Logprob | None] = []
        for event in events:
            if isinstance(event, PromptScores):  # A prompt's first token has no probability.
                tokens.append(self.request.prompts[choice // self.request.n].tokens[0])
                scores.append(None)
            if isinstance(event, PromptScores | Text):
                tokens += [logprob.token for logprob in event.logprobs]
                scores += event.logprobs
        labels = []
        offsets = []
        for token in tokens:
            offset = self._offsets[choice]
            label = self._vocabulary.label_of(token)
            labels.append(label.removeprefix(" ") if offset == -1 else label)
            offsets.append(max(0, offset))
            self._offsets[choice] += self._characters_in(token)
        return {
            "tokens": labels,
            "token_logprobs": [score.value if score else None for score in scores],
            "top_logprobs": LazyList(scores, self._alternatives),
            "text_offset": offsets,
        }

    def _alternatives(self, score: Logprob | None) -> JsonObject | None:
        if score is None:
            return None
        pairs = (*score.top, (score.token, score.value))
        return {self._vocabulary.label_of(token): value for token, value in pairs}

    def _characters_in(self, token: int) -> int:
        """Count the characters that begin in a token. In UTF-8, a byte that starts with the bits 10 begins none."""
        return sum(byte >> 6 != 0b10 for byte in self._vocabulary.bytes_of(token))


def _read_prompts(fields: Fields, token_count: int, limit: int) -> list[GivenPrompt]:
    value = fields.get("prompt")
    is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
    prompts = value if is_batch else [value]
    if not all(isinstance(prompt, str) or (isinstance(prompt, list) and prompt) for prompt in prompts):
        fields.invalid("prompt", "a string, a list of token ids, or a list of either")
    if len(prompts) > limit:
        fields.refuse("prompt", f"has {len(prompts)} prompts, and prompts times n may be {MAX_CHOICES} at most")
    return [
        prompt if isinstance(prompt, str) else fields.token_ids("prompt", prompt, token_count) for prompt in prompts
    ]
