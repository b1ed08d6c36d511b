"""`warmlm bench`: this machine's speed, through the same engine that serves."""

import logging
import queue
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from warmlm import machine
from warmlm.chat.prompt import Prompt
from warmlm.errors import StartupError
from warmlm.inference.catalog import Catalog
from warmlm.inference.events import Event, Failure, Usage
from warmlm.inference.request import GenerateRequest, Sampling
from warmlm.inference.served import ServedModel
from warmlm.settings import Settings

_SECONDS_EACH = 10  # a slow machine gets fewer tokens, so that the whole takes under a minute
_BANDWIDTH_BYTES = 2**30  # far more than any cache holds


def bench(settings: Settings) -> Iterator[str]:
    logging.getLogger("warmlm").setLevel(logging.WARNING)
    host = Catalog(replace(settings, cache_disk=0, draft="none"))
    host.start()
    try:
        served = host.loaded.result()
        if served.mode == "diffusion" or not served.generates:
            raise StartupError(f"bench measures models that write token by token, and {served.name} does not.")
        threads, weights = settings.threads or machine.cpu_count(), served.weight_bytes
        yield f"{served.name}: {weights / 1e6:.0f} MB of weights, kernels {served.kernels}, {threads} cores"
        room = served.prompter.maximum // 2
        trial = _run(served, _random_tokens(served, min(8, room)), 3)
        prompt = _random_tokens(served, max(8, min(512, room, int(trial.prefill_tps * _SECONDS_EACH))))
        cold = _run(served, prompt, 1)
        yield f"prefill           {cold.prefill_tps:8.1f} tokens/s over {len(prompt)} tokens"
        count = max(2, min(64, room, int(trial.decode_tps * _SECONDS_EACH)))
        decode = _run(served, _random_tokens(served, 4), count).decode_tps
        yield f"decode            {decode:8.1f} tokens/s over {count} tokens"
        warm = _run(served, prompt + _random_tokens(served, 8), 1).first_token_ms
        yield f"warm first token  {warm:8.1f} ms with 8 new tokens; cold {cold.first_token_ms:.1f} ms"
        bandwidth = _gpu_bandwidth() if served.kernels in ("metal", "cuda") else cpu_bandwidth(threads)
        share = 100 * weights * decode / bandwidth
        yield f"memory bandwidth  {share:8.0f} % of {bandwidth / 1e9:.1f} GB/s, if each token reads all the weights"
    finally:
        host.stop()


def cpu_bandwidth(threads: int) -> float:
    """Bytes a second that these threads can read: the best of five passes."""
    size = min(_BANDWIDTH_BYTES, machine.memory_bytes() // 8)
    parts = np.array_split(np.ones(size // 4, np.uint32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return size / min(_seconds(lambda: list(pool.map(np.max, parts))) for _ in range(5))


def _gpu_bandwidth() -> float:
    import mlx.core as mx

    data = mx.ones(_BANDWIDTH_BYTES // 4)
    return _BANDWIDTH_BYTES / min(_seconds(lambda: mx.eval(mx.sum(data))) for _ in range(5))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _random_tokens(served: ServedModel, count: int) -> list[int]:
    return random.choices(range(served.token_count), k=count)


def _run(served: ServedModel, tokens: list[int], count: int) -> Usage:
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    prompt = Prompt(tokens, checkpoints=(len(tokens) - 1,))
    served.submit(GenerateRequest((prompt,), Sampling(temperature=0), max_tokens=count, ignore_eos=True), events.put)
    while not isinstance(event := events.get(), Usage):
        if isinstance(event, Failure):
            raise StartupError(f"{event.error}.")
    return event
