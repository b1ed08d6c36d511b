"""Makes a sequence of each choice that the scheduler admits."""

from dataclasses import replace

from warmlm.cache.keys import for_adapter, salted
from warmlm.cache.retokenise import Edit, apply_edits, find_edits, move_positions
from warmlm.chat.prompts.prompt import Prompt
from warmlm.chat.vocabulary import Vocabulary
from warmlm.inference.engines.decode.parts import DecodeParts
from warmlm.inference.engines.decode.sequence import Sequence, SequenceKV
from warmlm.inference.job import Job
from warmlm.inference.request import GenerateRequest
from warmlm.inference.sampling.sampler import Sampler
from warmlm.inference.sampling.stop import StopDetector


class SequenceFactory:
    def __init__(self, parts: DecodeParts, vocabulary: Vocabulary, context_length: int) -> None:
        self._runner = parts.runner
        self._store = parts.store
        self._adapters = parts.adapters
        self._vocabulary = vocabulary
        self._context_length = context_length

    def __call__(self, job: Job[GenerateRequest], choice: int) -> Sequence:
        request = job.request
        prompt_index, sibling = divmod(choice, request.n)
        if sibling == 0:
            job.prompts[prompt_index] = self._tokenised_as_cached(job.prompts[prompt_index], request)
        prompt = job.prompts[prompt_index]

        constraint = request.constraint.copy() if request.constraint else None
        sampler = Sampler(self._runner.xp, request.sampling, sibling, prompt.tokens, self._runner.width, constraint)
        closing = prompt.reply_format.end_of_thinking if request.thinking_budget else ""
        snapshot_points = list(prompt.snapshot_points) if self._runner.layout.needs_snapshots else []
        return Sequence(
            job=job,
            choice=choice,
            prompt=prompt,
            tokens=list(prompt.tokens),
            limit=request.reply_limit(self._context_length - len(prompt.tokens)),
            sampler=sampler,
            detector=StopDetector(self._vocabulary, request, prompt.reply_format, choice, job.sink),
            end_of_thinking=self._vocabulary.encode_continuation(closing) if closing else [],
            kv=SequenceKV(self._cache_key(prompt, request), snapshot_points),
        )

    def _cache_key(self, prompt: Prompt, request: GenerateRequest) -> list[int]:
        key = prompt.key
        if request.adapter:
            key = for_adapter(key, self._adapters[request.adapter - 1])
        return salted(key, request.cache_salt)

    def _tokenised_as_cached(self, prompt: Prompt, request: GenerateRequest) -> Prompt:
        """Give past replies the tokens that the model wrote, where the tokenizer splits their text otherwise."""
        if not prompt.replies:
            return prompt
        edits = find_edits(
            self._cache_key(prompt, request),
            prompt.replies,
            self._store.cache.roots,
            self._vocabulary.text_bytes_of,
            drops_first_space=prompt.reply_format.drops_first_space,
        )
        if not edits:
            return prompt
        retokenised = _retokenised(prompt, edits)
        return retokenised if len(retokenised.tokens) < self._context_length else prompt


def _retokenised(prompt: Prompt, edits: tuple[Edit, ...]) -> Prompt:
    images = (replace(placed, start=move_positions([placed.start], edits)[0]) for placed in prompt.images)
    return replace(
        prompt,
        tokens=apply_edits(prompt.tokens, edits),
        message_ends=tuple(move_positions(prompt.message_ends, edits)),
        snapshot_points=tuple(move_positions(prompt.snapshot_points, edits)),
        replies=(),
        images=tuple(images),
    )
