"""A model as the dialects see it: how to make its prompts, what it can do, and where its requests go."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import RequestError
from warmlm.inference.events import Sink
from warmlm.inference.problem import Problem
from warmlm.inference.request import GenerateRequest, Request, Sampling
from warmlm.models.checkpoint.modelfile import REPEAT_LAST_N
from warmlm.settings import Settings

if TYPE_CHECKING:
    from warmlm.chat.prompts.prompter import Prompter
    from warmlm.inference.instance import ModelInstance
    from warmlm.inference.job import Job
    from warmlm.inference.sampling.grammar import Grammars
    from warmlm.models.encoders.embedding import EmbeddingRecipe
    from warmlm.models.encoders.rerank import RerankRecipe
    from warmlm.models.vision.processor import Processor


@dataclass(frozen=True)
class LoadedModel:
    """Any thread may use it. It stays valid while its weights are unloaded, and a request brings them back."""

    name: str
    instance: "ModelInstance[Any]"
    capabilities: tuple[str, ...]  # as /v1/models lists them
    prompter: "Prompter"
    grammars: "Grammars"
    token_count: int  # ids below this are valid
    truncate: bool  # whether input that is too long is cut, where a request does not say

    defaults: Sampling  # for the values that a request leaves out
    default_stops: tuple[str, ...] = ()
    default_max_tokens: int | None = None
    repeat_last_n: int = REPEAT_LAST_N  # the window of the penalties on Ollama's routes

    # Labels for /health.
    kernels: str | None = None
    runner: str | None = "graph"
    mode: str = "baseline"

    adapter: int = 0  # for a model that is another's weights with a LoRA adapter
    serves: type[Request] = GenerateRequest
    refuse: Callable[[GenerateRequest], None] | None = None  # raises for what the engine can't honour
    outside: bool = False  # whether another process generates
    images: "Processor | None" = None
    why_no_images: str = "this model reads only text"
    embedding: "EmbeddingRecipe | None" = None
    reranking: "RerankRecipe | None" = None

    @property
    def generates(self) -> bool:
        return self.serves is GenerateRequest

    @property
    def loaded(self) -> bool:
        return self.instance.engine is not None

    @property
    def problem(self) -> Problem | None:
        return self.instance.problem

    @property
    def weight_bytes(self) -> int:
        """The size of its weights in memory, which is 0 while it is unloaded."""
        return self.instance.memory.weights

    @property
    def expires_in(self) -> float:
        """The seconds for which it stays loaded if no request comes. They may be infinite."""
        return self.instance.expires_in

    def stats(self) -> dict[str, int]:
        return self.instance.stats()

    def submit(self, request: Request, sink: Sink) -> "Job[Any]":
        """Queue a request. Its events go to `sink`, on the inference thread."""
        if not isinstance(request, self.serves):
            raise RequestError("no model that can do this is served here", "model")
        if not all(prompt.tokens for prompt in request.prompts):
            raise RequestError("the prompt has no tokens, so the model has nothing to go on from")
        if isinstance(request, GenerateRequest):
            request = replace(request, adapter=self.adapter)
            if self.refuse:
                self.refuse(request)
        return self.instance.submit(request, sink)

    def prefill_when_idle(self, prompt: Prompt, cache_salt: str) -> None:
        """Have a prompt that is likely to come computed and cached, while no client is waiting."""
        if self.loaded and not self.problem:
            greedy = Sampling(temperature=0)
            request = GenerateRequest((prompt,), greedy, max_tokens=0, adapter=self.adapter, cache_salt=cache_salt)
            self.instance.submit(request, lambda event: None, background=True)

    def load(self) -> Future[None]:
        """Have the weights loaded now. The future fails with a `StartupError` if they can't be."""
        return self.instance.request_load()

    def keep_alive(self, seconds: float) -> None:
        """Unload the model once it has been idle this long: at once for 0, and never for infinity."""
        self.instance.set_keep_alive(seconds)

    def configure_disk(self, settings: Settings) -> int:
        """Switch to the disk cache of these settings, and return how many conversations it holds."""
        return self.instance.use_disk(settings)
