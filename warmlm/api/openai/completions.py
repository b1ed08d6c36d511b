"""Answers POST /v1/completions."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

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
from warmlm.api.pipeline.lazy_json import LazyList
from warmlm.api.pipeline.reply import Choice, Reply, Update
from warmlm.chat.messages import Conversation, Message
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.events import Logprob, PromptScores, Text
from warmlm.inference.loaded import LoadedModel
from warmlm.json_types import JsonObject

MAX_CHOICES = 2048  # prompts times n

GivenPrompt = str | list[int]


class CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    default_cap: int | None = None

    def __init__(self, fields: Fields, model: LoadedModel) -> None:
        super().__init__(fields, model)
        refuse_unsupported("completions", fields)
        request = read_request(fields, model)
        if (fields.integer("best_of", 1) or 1) > request.n:
            fields.refuse("best_of", "above n is not supported; ask for n choices with logprobs, and pick one")
        given = _read_prompts(fields, model.token_count, MAX_CHOICES // request.n)
        echo = fields.flag("echo")
        self._suffix = fields.string("suffix")
        if self._suffix and echo:
            fields.refuse("echo", "can't be used with suffix, since the model then reads the text out of order")
        top_logprobs = None if fields.get("logprobs") is False else fields.integer("logprobs", 0, MAX_TOP_LOGPROBS)
        cap = read_token_cap(fields, self.default_cap)
        truncate = read_truncate(fields, model)
        with suggesting_truncation(truncate):
            prompts = tuple(self.prompt_for(prompt, model, truncate) for prompt in given)
        self.request = replace(
            request,
            prompts=prompts,
            max_tokens=cap,
            top_logprobs=top_logprobs,
            score_prompt=echo and top_logprobs is not None,
        )
        self._echoes = [self._prompt_text(*pair) if echo else "" for pair in zip(given, prompts, strict=True)]
        # Where each choice's first token starts in its text, in characters, and where a stream's next token does.
        starts = [self._start_offset(*pair) for pair in zip(prompts, self._echoes, strict=True)]
        self._starts = [start for start in starts for _ in range(request.n)]
        self._streamed_offsets = list(self._starts)

    def prompt_for(self, given: GivenPrompt, model: LoadedModel, truncate: bool) -> Prompt:
        """Turn one of the request's prompts into tokens."""
        if not self._suffix:
            return model.prompter.text(given, truncate=truncate)
        prefix = given if isinstance(given, str) else self._vocabulary.decode(given)
        return infill_prompt(model.prompter, prefix, self._suffix, truncate=truncate)

    def opening(self) -> Iterator[bytes]:
        if self.request.score_prompt:  # The prompt is then echoed with its scores.
            return
        for choice in range(self.request.choices):
            if self._echo(choice):
                yield self.chunk([self.empty_delta(choice) | {"text": self._echo(choice)}])

    def empty_delta(self, choice: int) -> JsonObject:
        return {"index": choice, "text": "", "logprobs": None, "finish_reason": None}

    def deltas(self, update: Update) -> Iterator[JsonObject]:
        if not isinstance(update, PromptScores | Text):
            return
        choice = update.choice
        is_prompt = isinstance(update, PromptScores)
        scores = [None, *update.logprobs] if is_prompt else update.logprobs
        logprobs, self._streamed_offsets[choice] = self._logprobs(choice, scores, self._streamed_offsets[choice])
        text = update.text if isinstance(update, Text) else self._echo(choice)
        yield self.empty_delta(choice) | {"text": text, "logprobs": logprobs}

    def text_of(self, choice: Choice) -> str:
        return self._echo(choice.index) + choice.text

    def content_of(self, choice: Choice) -> JsonObject:
        return {"text": self.text_of(choice)}

    def logprobs_of(self, choice: Choice) -> JsonObject | None:
        of_prompt = [] if choice.prompt_scores is None else [None, *choice.prompt_scores]
        logprobs, _ = self._logprobs(choice.index, [*of_prompt, *choice.logprobs], self._starts[choice.index])
        return logprobs

    def _prompt_text(self, given: GivenPrompt, prompt: Prompt) -> str:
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

    def _logprobs(self, choice: int, scores: Sequence[Logprob | None], start: int) -> tuple[JsonObject | None, int]:
        """Return this route's four lists for tokens that begin at the offset `start`, and the offset after them.

        A score of None stands for the prompt's first token, which has no probability.
        """
        if self.request.top_logprobs is None:
            return None, start
        first_token = self.request.prompts[choice // self.request.n].tokens[0]
        tokens = [score.token if score else first_token for score in scores]
        *offsets, end = accumulate(map(self._characters_in, tokens), initial=start)
        labels = [
            label.removeprefix(" ") if offset == -1 else label
            for label, offset in zip(map(self._vocabulary.label_of, tokens), offsets, strict=True)
        ]
        lists = {
            "tokens": labels,
            "token_logprobs": [score.value if score else None for score in scores],
            "top_logprobs": LazyList(scores, self._alternatives),
            "text_offset": [max(0, offset) for offset in offsets],
        }
        return lists, end

    def _alternatives(self, score: Logprob | None) -> JsonObject | None:
        if score is None:
            return None
        pairs = (*score.top, (score.token, score.value))
        return {self._vocabulary.label_of(token): value for token, value in pairs}

    def _characters_in(self, token: int) -> int:
        """Count the characters that begin in a token. UTF-8's continuation bytes start with the bits 10."""
        return sum(byte >> 6 != 0b10 for byte in self._vocabulary.bytes_of(token))


class OutsideCompletionExchange(CompletionExchange):
    """Serves the clients of an outside engine: a string prompt goes through the template, and the reply has more."""

    default_cap = 50

    def __init__(self, fields: Fields, model: LoadedModel) -> None:
        self._started = time.perf_counter()
        system = fields.string("system")
        self._system = (Message("system", system),) if system else ()
        super().__init__(fields, model)

    def prompt_for(self, given: GivenPrompt, model: LoadedModel, truncate: bool) -> Prompt:
        if self._suffix or not isinstance(given, str):
            return super().prompt_for(given, model, truncate)
        return model.prompter.chat(Conversation((*self._system, Message("user", given)), truncate=truncate))

    def whole(self, reply: Reply) -> JsonObject:
        usage = reply.usage
        return super().whole(reply) | {
            "text": self.text_of(reply.first),
            "output_tokens": list(usage.output),
            "prompt_tokens": usage.prompt_tokens,
            "gen_tokens": usage.completion_tokens,
            "prefill_tps": usage.prefill_tps,
            "decode_tps": usage.decode_tps,
            "elapsed_s": round(time.perf_counter() - self._started, 3),
        }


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
