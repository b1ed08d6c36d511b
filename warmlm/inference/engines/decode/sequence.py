"""A sequence: one choice of a request, from its admission to the end of its reply."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

import numpy as np
from numpy.typing import NDArray

from warmlm.cache.prefix_cache import Hit
from warmlm.chat.prompts.images import Placed
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.events import Logprob
from warmlm.inference.job import Job
from warmlm.inference.kv.arrays import Array
from warmlm.inference.kv.state import Mark, SequenceCache
from warmlm.inference.request import GenerateRequest
from warmlm.inference.sampling.sampler import Sampler
from warmlm.inference.sampling.stop import StopDetector


class Status(Enum):
    WAITING = auto()  # for memory, for the disk, or for a prefix that another sequence is computing
    PREFILLING = auto()
    DECODING = auto()
    PREEMPTED = auto()  # it gave up its memory, and waits to go on from the prefix cache
    FINISHED = auto()


@dataclass
class SequenceKV:
    """Where a sequence's KV cache stands."""

    prompt_key: list[int]  # the prompt as the prefix cache knows it
    snapshot_points: list[int]  # the positions at which prefill pauses, for a snapshot
    reserved: int = 0  # how many tokens memory is set aside for
    hit: Hit | None = None  # the prefix cache's hit, while it is being read from disk
    state: SequenceCache | None = None  # only while the sequence is prefilling or decoding
    mark: Mark | None = None  # from before the latest forward pass, if that may have to be undone
    saved: int = 0  # how many tokens have been offered to the prefix cache


@dataclass(eq=False)
class Sequence:
    job: Job[GenerateRequest]
    choice: int
    prompt: Prompt
    tokens: list[int]  # the prompt, and then the reply so far
    limit: int  # on the reply's tokens
    sampler: Sampler
    detector: StopDetector
    end_of_thinking: list[int]  # the tokens to force when the thinking budget is spent
    kv: SequenceKV

    status: Status = Status.WAITING
    arrival: int = field(default_factory=count().__next__)  # lower is older
    pending: Array | None = None  # the next token, while the pass that samples it is in flight
    prompt_scores: list[Logprob] = field(default_factory=list)
    features: dict[bytes, NDArray[np.float32]] = field(default_factory=dict)  # image embeddings, by the image's digest

    @property
    def running(self) -> bool:
        return self.status in (Status.PREFILLING, Status.DECODING)

    @property
    def state(self) -> SequenceCache:
        """The KV cache of a running sequence."""
        assert self.kv.state
        return self.kv.state

    @property
    def computed(self) -> int:
        """How many of its tokens have their KV."""
        return self.kv.state.length if self.kv.state else 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def key(self) -> list[int]:
        """Its tokens as the prefix cache knows them. Images and adapters give some of them other ids there."""
        if self.kv.prompt_key is self.prompt.tokens:
            return self.tokens
        return self.kv.prompt_key + self.tokens[len(self.prompt.tokens) :]

    @property
    def scores_prompt(self) -> bool:
        """Whether the logits of every prompt token are still needed."""
        return self.job.request.score_prompt and not self.generated

    @property
    def horizon(self) -> int:
        """How many tokens may be sampled before the engine has to look at them."""
        if self.sampler.forced:
            return 1
        budget = self.job.request.thinking_budget or 0
        if self.end_of_thinking and self.generated < budget:
            return min(self.limit, budget) - self.generated
        return self.limit - self.generated

    def append(self, token: int, logprob: Logprob | None) -> None:
        """Add a sampled token to the reply, and send the client whatever text it completes."""
        self.tokens.append(token)
        self.status = Status.DECODING
        self.sampler.accept(token)
        self.job.record_token()
        self.detector.feed(token, logprob)
        if self.detector.thinking:
            self.job.reasoned += 1
            if self.generated == self.job.request.thinking_budget:
                self.sampler.forced.extend(self.end_of_thinking)

    def images_to_encode(self) -> Iterator[Placed]:
        """Yield the images that prefill has yet to pass, and whose embeddings it lacks."""
        if self.status is not Status.PREFILLING:
            return
        for placed in self.prompt.images:
            if placed.places[-1] >= self.computed and placed.image.digest not in self.features:
                yield placed

    def image_embeddings(self, start: int, end: int) -> dict[int, NDArray[np.float32]]:
        """Return the embeddings of the image tokens in this range of positions, by position."""
        embeddings = {}
        for placed in self.prompt.images:
            for index, place in enumerate(placed.places):
                if start <= place < end:
                    embeddings[place] = self.features[placed.image.digest][index]
        return embeddings
