"""What all loaders share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Generic

from warmlm.chat.prompts.prompter import Prompter
from warmlm.errors import StartupError
from warmlm.inference.budget import MemoryAccount
from warmlm.inference.engines.base import Engine, EngineContext
from warmlm.inference.instance import ModelInstance
from warmlm.inference.job import RequestT
from warmlm.inference.kv.footprint import Footprint
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import Sampling
from warmlm.inference.sampling.grammar import Grammars
from warmlm.kernels.backend import Backend
from warmlm.models.checkpoint.base import Checkpoint
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.fit import more_memory
from warmlm.settings import Settings

log = logging.getLogger("warmlm")

_LEAST_CONTEXT = 256  # tokens; with room for fewer, a model is of no use
CHAT_CAPABILITIES = ("chat", "completions", "tools")


class Loader(ABC, Generic[RequestT]):
    """Only `build_engine` runs on the inference thread. The rest reads files, and touches no array."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, backend: Backend) -> None:
        self.settings = settings
        self.checkpoint = checkpoint
        self.backend = backend
        self._context_is_planned = False

    def prepare(self) -> None:
        """Do the slow work that must come before the first load, so that the inference thread need not."""
        _ = self.prompter

    def prepare_meanwhile(self) -> None:
        """Do the slow work that may go on beside the first load."""

    @abstractmethod
    def build_engine(self, context: EngineContext[RequestT]) -> Engine: ...

    @abstractmethod
    def describe(self, instance: ModelInstance[RequestT]) -> LoadedModel:
        """Return the model as the dialects see it. It has been loaded once, and a reload changes none of this."""

    @cached_property
    def prompter(self) -> Prompter:
        tokenizer = load_tokenizer(self.checkpoint, self.settings)
        context_length = self.checkpoint.config.context_length(self.settings.max_seq_len)
        prompter = Prompter(tokenizer.vocabulary, tokenizer.template, context_length)
        prompter.system = self.settings.system or self.checkpoint.modelfile.system
        prompter.examples = self.checkpoint.modelfile.messages
        return prompter

    def _served(
        self, instance: ModelInstance[RequestT], capabilities: tuple[str, ...], width: int | None = None
    ) -> LoadedModel:
        """Describe what every kind of model has. `width` is that of its logits."""
        vocabulary = self.prompter.vocabulary
        width = width or len(vocabulary)
        config = self.checkpoint.config
        modelfile = self.checkpoint.modelfile
        sampling = {**self._fallback_sampling(), **config.sampling, "seed": modelfile.seed, **self.settings.sampling}
        return LoadedModel(
            name=self.settings.model_name,
            instance=instance,
            capabilities=capabilities,
            prompter=self.prompter,
            grammars=Grammars(vocabulary, width),
            defaults=Sampling().updated(sampling),
            default_stops=config.stops,
            default_max_tokens=modelfile.max_tokens,
            repeat_last_n=modelfile.repeat_last_n,
            token_count=min(len(vocabulary), width),
            kernels=self.backend.name,
            truncate=self.settings.truncate,
        )

    def _fallback_sampling(self) -> Mapping[str, float]:
        """Return the sampling values for the options that neither a flag nor the model's files state."""
        return {}

    def _plan_context(self, footprint: Footprint, memory: MemoryAccount) -> None:
        """At the first load, cut the context to what one sequence's KV cache can have."""
        if self._context_is_planned:
            return
        wanted = self.prompter.maximum + 1
        fitting = footprint.tokens_within(memory.plan_context(), wanted)
        if fitting < min(wanted, _LEAST_CONTEXT):
            advice = f"use --quantize 4, or {more_memory(self.settings.memory_limit)}"
            raise StartupError(f"{self.settings.model} leaves no memory for a conversation; {advice}.")
        if fitting < wanted:
            log.warning("the context is cut from %d tokens to the %d that --memory-limit holds", wanted, fitting)
            self.prompter.shorten(fitting, "no more fits within the server's --memory-limit")
        self._context_is_planned = True
