"""What the benchmarks of embeddings and of reranking share: their peer, their text and their timing."""

import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from harness import Server
from sentence_transformers import CrossEncoder, SentenceTransformer

MANUAL = " ".join(" ".join(topics.values()).split())


class Reference(Server):
    """In this process, so it pays for no HTTP."""

    def __init__(self, model: SentenceTransformer | CrossEncoder, threads: int) -> None:
        super().__init__("sentence-transformers=http://")
        torch.set_num_threads(threads)
        self.model = model


def rate_of(work: Callable[[], int]) -> float:
    """Return texts a second. `work` returns how many texts it did."""
    time.sleep(0.3)  # the other side's threads spin for a while
    started = time.perf_counter()
    count = work()
    return count / (time.perf_counter() - started)
