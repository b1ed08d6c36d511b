"""A loaded model as the dialects see it: how to make its prompts, and the queue that its requests go to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import RequestError
from warmlm.inference.events import Sink
from warmlm.inference.info import ModelInfo
from warmlm.inference.job import Job
from warmlm.inference.job_queue import JobQueue
from warmlm.inference.request import GenerateRequest, Request, Sampling
from warmlm.models.checkpoint.modelfile import REPEAT_LAST_N

if TYPE_CHECKING:
    from warmlm.chat.prompts.prompter import Prompter
    from warmlm.inference.sampling.grammar import Grammars
    from warmlm.models.encoders.embedding import EmbeddingRecipe
    from warmlm.models.encoders.rerank import RerankRecipe
    from warmlm.models.vision.processor import Processor


@dataclass(frozen=True)
class LoadedModel:
    """All of it comes from one checkpoint, and any thread may use it.

    Its queue closes when the model is unloaded, so its prompts can never reach the weights of another version.
    """

    name: str
    info: ModelInfo
    queue: JobQueue[Any]
    prompter: "Prompter"
    grammars: "Grammars"
    token_count: int  # ids below this are valid
    truncate: bool  # whether input that is too long is cut, where a request does not say

    defaults: Sampling  # for the values that a request leaves out
    default_stops: tuple[str, ...] = ()
    default_max_tokens: int | None = None
    repeat_last_n: int = REPEAT_LAST_N  # the window of the penalties on Ollama's routes

    adapter: int = 0  # the LoRA adapter that this name picks, counted from 1
    serves: type[Request] = GenerateRequest
    refuse: Callable[[GenerateRequest], None] | None = None  # raises for what the engine can't honour
    outside: bool = False  # whether another process generates
    images: "Processor | None" = None
    embedding: "EmbeddingRecipe | None" = None
    reranking: "RerankRecipe | None" = None

    @property
    def generates(self) -> bool:
        return self.serves is GenerateRequest

    def submit(self, request: Request, sink: Sink) -> Job[Any]:
        """Queue a request. Its events go to `sink`, on the inference thread."""
        if not isinstance(request, self.serves):
            raise RequestError("no model that can do this is served here", "model")
        if not all(prompt.tokens for prompt in request.prompts):
            raise RequestError("the prompt has no tokens, so the model has nothing to go on from")
        if isinstance(request, GenerateRequest):
            request = replace(request, adapter=self.adapter)
            if self.refuse:
                self.refuse(request)
        return self.queue.submit(request, sink, model_name=self.name)

    def prefill_when_idle(self, prompt: Prompt, cache_salt: str) -> Job[Any]:
        """Have a prompt that is likely to come computed and cached, while no client is waiting."""
        greedy = Sampling(temperature=0)
        request = GenerateRequest((prompt,), greedy, max_tokens=0, adapter=self.adapter, cache_salt=cache_salt)
        return self.queue.submit(request, lambda event: None, model_name=self.name, background=True)
