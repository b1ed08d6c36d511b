"""`warmlm bench` measures this machine's speed through the engine that serves, and compares it with mlx-lm's."""

import logging
import platform
import queue
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import numpy as np

from warmlm import machine
from warmlm.chat.prompts.prompt import Prompt
from warmlm.errors import StartupError, one_line
from warmlm.inference.catalog import Catalog
from warmlm.inference.events import Event, Failure, Text, Usage
from warmlm.inference.loaded import LoadedModel
from warmlm.inference.request import GenerateRequest, Sampling
from warmlm.kernels.backend import GPUS
from warmlm.models.store.resolver import open_model
from warmlm.settings import Settings
from warmlm.upstream import import_mlx_lm_utils
from warmlm.version import VERSION

_SECONDS_EACH = 10  # a slow machine gets fewer tokens, so that the whole takes under a minute
_BANDWIDTH_BYTES = 2**30  # far more than any cache holds

_STREAMS = 4
_TIE = 0.25  # of log-probability; rounding alone can swap two tokens that are this close
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a haiku about rain.",
    "List the planets, in order from the sun.",
    "How does a hash table work? Give a short example.",
)


def bench(settings: Settings) -> Iterator[str]:
    """Yield the lines of a report on one model's speed."""
    with _serving(settings) as (served, weight_bytes):
        threads = settings.threads or machine.cpu_count()
        yield f"{served.name}: {weight_bytes / 1e6:.0f} MB of weights, kernels {served.info.kernels}, {threads} cores"
        room = served.prompter.maximum // 2
        trial = _usage(served, _random_tokens(served, min(8, room)), 3)
        prompt = _random_tokens(served, max(8, min(512, room, int(trial.prefill_tps * _SECONDS_EACH))))
        cold = _usage(served, prompt, 1)
        yield f"prefill           {cold.prefill_tps:8.1f} tokens/s over {len(prompt)} tokens"
        count = max(2, min(64, room, int(trial.decode_tps * _SECONDS_EACH)))
        decode = _usage(served, _random_tokens(served, 4), count).decode_tps
        yield f"decode            {decode:8.1f} tokens/s over {count} tokens"
        warm = _usage(served, prompt + _random_tokens(served, 8), 1).first_token_ms
        yield f"warm first token  {warm:8.1f} ms with 8 new tokens; cold {cold.first_token_ms:.1f} ms"
        bandwidth = _gpu_bandwidth() if served.info.kernels in GPUS else cpu_bandwidth(threads)
        share = 100 * weight_bytes * decode / bandwidth
        yield f"memory bandwidth  {share:8.0f} % of {bandwidth / 1e9:.1f} GB/s, if each token reads all the weights"


@dataclass(frozen=True)
class _Workload:
    """What both engines are timed on. mlx-lm's CPU back end is scalar, so it is much smaller there."""

    long_prompt: list[int]
    questions: list[list[int]]
    reply_tokens: int


# Takes prompts and a number of tokens, and generates that many for all the prompts at once.
_Generate = Callable[[list[list[int]], int], object]


def compare(settings: Settings) -> Iterator[str]:
    """Yield a Markdown report that sets warmlm's speed and greedy tokens beside mlx-lm's."""
    # With no prefix cache, every prompt is computed, as it is by mlx-lm.
    with _serving(replace(settings, cache_memory=0, parallel=_STREAMS)) as (served, weight_bytes):
        folder = open_model(settings).path
        if not folder.is_dir():
            raise StartupError(f"mlx-lm can't read {folder.name}; give --compare a model in safetensors.")
        on_gpu = served.info.kernels in GPUS
        work = _workload(served, on_gpu)
        yield f"{served.name}, {weight_bytes / 1e6:.0f} MB, on {served.info.kernels}: {_describe_machine(on_gpu)}"
        speeds = _speeds(lambda prompts, count: _generate(served, prompts, count), work)
        alone = _generate(served, work.questions[:1], work.reply_tokens, top_logprobs=0)
        batched = _generate(served, work.questions, work.reply_tokens, top_logprobs=0)
    with _MlxLm.loaded(folder, on_gpu, settings.trust_remote_code) as peer:
        peer_speeds = _speeds(peer.generate, work)
        verdicts = [peer.check(work.questions[0], _tokens(replies[0])) for replies in (alone, batched)]
    yield ""
    yield "| Tokens a second | warmlm | mlx-lm |"
    yield "|---|---|---|"
    rows = (f"Prefill of {len(work.long_prompt)}", "Decode", f"Decode, {_STREAMS} streams in all")
    for row, ours, theirs in zip(rows, speeds, peer_speeds, strict=True):
        yield f"| {row} | {ours:.1f} | {theirs:.1f} |"
    yield ""
    yield f"- Greedy tokens, alone: {verdicts[0]}"
    yield f"- Greedy tokens, in a batch: {verdicts[1]}"


class _MlxLm:
    """mlx-lm's own generation, on a model that its own loader has read."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        load_model = import_mlx_lm_utils().load_model
        try:
            self._model = load_model(folder, trust_remote_code=trust_remote_code)[0]
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"mlx-lm can't load this model to compare with: {one_line(error)}") from None

    @classmethod
    @contextmanager
    def loaded(cls, folder: Path, on_gpu: bool, trust_remote_code: bool) -> Iterator["_MlxLm"]:
        from warmlm.kernels import hooks

        device = mx.Device(mx.gpu if on_gpu else mx.cpu)
        with mx.stream(device), hooks.building(device, {}):
            yield cls(folder, trust_remote_code)

    def generate(self, prompts: list[list[int]], count: int) -> None:
        from mlx_lm.generate import BatchGenerator

        if len(prompts) == 1:
            list(self._steps(prompts[0], count))
        else:
            generator = BatchGenerator(self._model, max_tokens=count, stream=mx.default_stream(mx.default_device()))
            generator.insert(prompts)
            while generator.next_generated():
                pass
            generator.close()

    def check(self, prompt: list[int], ours: list[int]) -> str:
        """Return a sentence on whether mlx-lm's greedy reply to `prompt` is `ours`."""
        for index, (token, logprobs) in enumerate(self._steps(prompt, len(ours))):
            if token != ours[index]:
                gap = float(logprobs[token] - logprobs[ours[index]])
                cause = "a tie, which rounding explains" if gap <= _TIE else "NOT A TIE: please report this"
                return f"the first {index} of {len(ours)} agree; the next two are {gap:.2f} apart, {cause}."
        return f"all {len(ours)} agree."

    def _steps(self, prompt: list[int], count: int) -> Iterator[tuple[int, mx.array]]:
        from mlx_lm.generate import generate_step

        stream = mx.default_stream(mx.default_device())
        yield from generate_step(mx.array(prompt), self._model, stream, max_tokens=count)


def _workload(served: LoadedModel, on_gpu: bool) -> _Workload:
    room = served.prompter.maximum // 2
    questions = [served.prompter.text(question).tokens[:room] for question in _QUESTIONS]
    prompt_tokens, reply_tokens = (512, 64) if on_gpu else (16, 8)
    return _Workload(_random_tokens(served, min(prompt_tokens, room)), questions, min(reply_tokens, room))


def _speeds(generate: _Generate, work: _Workload) -> list[float]:
    """Return the tokens a second of prefill, of decoding one stream, and of decoding several."""

    def seconds(prompts: list[list[int]], count: int) -> float:
        return _seconds(lambda: generate(prompts, count))

    generate([work.long_prompt], 2)  # a GPU compiles its kernels at their first use
    speeds = [len(work.long_prompt) / seconds([work.long_prompt], 1)]
    for prompts in (work.questions[:1], work.questions):
        generate(prompts, 2)
        decoding = seconds(prompts, work.reply_tokens + 1) - seconds(prompts, 1)
        speeds.append(len(prompts) * work.reply_tokens / decoding if decoding > 0 else float("nan"))
    return speeds


def _describe_machine(on_gpu: bool) -> str:
    processor = mx.device_info()["device_name"] if on_gpu else f"{machine.cpu_count()} cores"
    versions = f"warmlm {VERSION}, mlx {version('mlx')}, mlx-lm {version('mlx-lm')}"
    return f"{processor!s}, {machine.memory_bytes() / 2**30:.0f} GB, {platform.platform(terse=True)}; {versions}"


def cpu_bandwidth(threads: int) -> float:
    """Return the bytes a second that these threads can read, in the best of five passes."""
    size = min(_BANDWIDTH_BYTES, machine.memory_bytes() // 8)
    parts = np.array_split(np.ones(size // 4, np.uint32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return size / min(_seconds(lambda: list(pool.map(np.max, parts))) for _ in range(5))


def _gpu_bandwidth() -> float:
    data = mx.ones(_BANDWIDTH_BYTES // 4)
    return _BANDWIDTH_BYTES / min(_seconds(lambda: mx.eval(mx.sum(data))) for _ in range(5))


@contextmanager
def _serving(settings: Settings) -> Iterator[tuple[LoadedModel, int]]:
    """Yield the model, and the bytes of its weights."""
    logging.getLogger("warmlm").setLevel(logging.WARNING)
    catalog = Catalog(replace(settings, cache_disk=0, draft="none"))
    catalog.start()
    try:
        catalog.ready.result()
        with catalog.find(None).lease() as lease:
            model = lease.result()
            if model.info.mode == "diffusion" or not model.generates:
                raise StartupError(f"bench measures models that write token by token, and {model.name} does not.")
            assert lease.handle.memory
            yield model, lease.handle.memory.weights
    finally:
        catalog.stop()


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _random_tokens(served: LoadedModel, count: int) -> list[int]:
    return random.choices(range(served.token_count), k=count)


def _usage(served: LoadedModel, tokens: list[int], count: int) -> Usage:
    usage = _generate(served, [tokens], count)[0][-1]
    assert isinstance(usage, Usage)
    return usage


def _generate(
    served: LoadedModel, prompts: list[list[int]], count: int, top_logprobs: int | None = None
) -> list[list[Event]]:
    """Decode `count` greedy tokens for all the prompts at once, and return each one's events."""
    queues: list[queue.SimpleQueue[Event]] = [queue.SimpleQueue() for _ in prompts]
    for tokens, events in zip(prompts, queues, strict=True):
        prompt = Prompt(tokens, snapshot_points=(len(tokens) - 1,))
        greedy = Sampling(temperature=0)
        request = GenerateRequest((prompt,), greedy, max_tokens=count, ignore_eos=True, top_logprobs=top_logprobs)
        served.submit(request, events.put)
    return [_collect(events) for events in queues]


def _collect(events: queue.SimpleQueue[Event]) -> list[Event]:
    collected = [events.get()]
    while not isinstance(collected[-1], Usage | Failure):
        collected.append(events.get())
    if isinstance(collected[-1], Failure):
        raise StartupError(f"{collected[-1].error}.")
    return collected


def _tokens(events: list[Event]) -> list[int]:
    return [logprob.token for event in events if isinstance(event, Text) for logprob in event.logprobs]
