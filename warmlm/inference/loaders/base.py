"""What all loaders share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Generic

from warmlm.chat.prompts.prompter import Prompter
from warmlm.errors import StartupError
from warmlm.inference.defaults import stated_defaults
from warmlm.inference.device import limit_memory
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.info import ModelInfo, describe
from warmlm.inference.job import RequestT
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import Sampling
from warmlm.inference.sampling.grammar import Grammars
from warmlm.inference.spec import ModelSpec
from warmlm.kernels.backend import choose_backend
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.fit import more_memory
from warmlm.threads import run_in_thread

log = logging.getLogger("warmlm")

_LEAST_CONTEXT = 256  # tokens; with room for fewer, a model is of no use
_TOKENIZER_BYTES = 300  # for each token of a vocabulary, at the least


class Loader(ABC, Generic[RequestT]):
    """Creating one refuses what can't work, and starts to read the tokenizer. `load` runs on the inference thread."""

    subject: ClassVar[str]  # what it loads, for messages
    refused: ClassVar[tuple[str, ...]] = ()  # the settings that can't apply to that

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.info = describe(spec, checkpoint)
        settings = spec.settings_for(checkpoint)
        settings.refuse(self.subject, *self.refused)
        self.backend = choose_backend(settings.device)
        if self.backend.advice and not settings.sock:
            log.warning("running on stock MLX, which is many times slower: %s", self.backend.advice)
        self.settings = replace(settings, memory_limit=limit_memory(self.backend, settings.memory_limit))
        self._defaults = stated_defaults(checkpoint, self.settings)
        self._prompter = run_in_thread(self._read_prompter)

    @abstractmethod
    def load(self, context: EngineContext[RequestT]) -> tuple[LoadedModel, Engine]: ...

    def join(self) -> None:
        """Wait until the tokenizer is read, so that a load that has failed leaves no thread behind."""
        self._prompter.exception()

    def _read_prompter(self) -> Prompter:
        tokenizer = load_tokenizer(self.checkpoint, self.settings)
        context_length = self.checkpoint.config.context_length(self.settings.max_seq_len)
        prompter = Prompter(tokenizer.vocabulary, tokenizer.template, context_length, system=self.info.system or None)
        prompter.examples = self._defaults.messages
        if "chat" in self.info.capabilities:
            prompter.log_formats(self.info.name)
        return prompter

    def _wait_for_prompter(self, context: EngineContext[RequestT]) -> Prompter:
        prompter = context.wait_for(self._prompter)
        context.memory.tokenizer = _TOKENIZER_BYTES * len(prompter.vocabulary)
        return prompter

    def _watching_tokenizer(self, context: EngineContext[RequestT]) -> EngineContext[RequestT]:
        """Return a context in which a long load ends as soon as the tokenizer or the template has failed."""

        def between_steps() -> None:
            if self._prompter.done():
                self._prompter.result()
            context.between_steps()

        return replace(context, between_steps=between_steps)

    def _loaded(self, context: EngineContext[RequestT], info: ModelInfo, width: int | None = None) -> LoadedModel:
        """Return what every kind of model has. `width` is that of its logits."""
        prompter = self._prompter.result()
        width = width or len(prompter.vocabulary)
        stated = self._defaults
        return LoadedModel(
            name=info.name,
            info=info,
            queue=context.queue,
            prompter=prompter,
            grammars=Grammars(prompter.vocabulary, width),
            defaults=Sampling().updated({**self._fallback_sampling(), **stated.sampling}),
            default_stops=stated.stops,
            default_max_tokens=None if stated.max_tokens == -1 else stated.max_tokens,
            repeat_last_n=stated.repeat_last_n,
            token_count=min(len(prompter.vocabulary), width),
            truncate=self.settings.truncate,
        )

    def _info(self, context: int, mode: str = "baseline", runner: str = "graph") -> ModelInfo:
        """Return the model's description, with what only a load can tell."""
        return replace(self.info, context=context, mode=mode, runner=runner, kernels=self.backend.name)

    def _fallback_sampling(self) -> Mapping[str, float]:
        """Return the sampling values for the options that neither a flag nor the model's files state."""
        return {}

    def _fit_context(self, prompter: Prompter, footprint: Footprint, context: EngineContext[RequestT]) -> None:
        """Cut the context to what one sequence's KV cache can have."""
        wanted = prompter.maximum + 1
        fitting = footprint.tokens_within(context.budget.promise_pool(context.memory), wanted)
        if fitting < min(wanted, _LEAST_CONTEXT):
            advice = f"use --quantize 4, or {more_memory(self.settings.memory_limit)}"
            raise StartupError(f"{self.settings.model} leaves no memory for a conversation; {advice}.")
        if fitting < wanted:
            log.warning("the context is cut from %d tokens to the %d that --memory-limit holds", wanted, fitting)
            prompter.shorten(fitting, "no more fits within the server's --memory-limit")
