"""Counts what decoding asks of MLX, for warmlm and for mlx-lm. No Mac runs the tests, so counts stand in for times."""

import io
import re
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.utils import load_model

from support.engines import Driven
from support.runners import tokens_of
from warmlm.kernels import hooks

MODELS = {  # each kind's family, and how it differs from the tiny configuration
    "dense": ("qwen3", {}),
    "hybrid": ("qwen3_5", {}),
    "mixture of experts": ("qwen3_moe", {}),
    "sliding window": ("gemma3_text", {"sliding_window": 128}),
}
# These only describe their input anew, and launch nothing.
_VIEWS = {
    "Broadcast",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unflatten",
    "View",
}
_WARM_UP_STEPS = 4


@dataclass
class Counts:
    ops: float = 0  # operations of the graphs that are evaluated, but for views
    syncs: float = 0  # waits for work that the device may not have finished
    copied: float = 0  # bytes written by concatenations, contiguous copies and updates in place

    def per(self, tokens):
        return Counts(self.ops / tokens, self.syncs / tokens, self.copied / tokens)


class _Counter:
    def __init__(self):
        self.counts = Counts()
        self._launches = {}  # by an array's id: a reference to it, and the number of the launch that computes it
        self._launched = 0
        self._finished = 0

    def launch(self, *trees):
        arrays = [array for array in arrays_in(trees) if not self._launch_of(array)]
        graph = io.StringIO()
        mx.export_to_dot(graph, *arrays)
        names = re.findall(r'label ="(\w+)', graph.getvalue())
        self.counts.ops += sum(name not in _VIEWS for name in names)
        self._launched += 1
        self._launches.update({id(array): (weakref.ref(array), self._launched) for array in arrays})

    def wait(self, *trees):
        self.launch(*trees)
        latest = max(map(self._launch_of, arrays_in(trees)), default=0)
        self.counts.syncs += latest > self._finished  # a stream runs its launches in order
        self._finished = max(self._finished, latest)

    def copy(self, array):
        self.counts.copied += getattr(array, "nbytes", 0)

    def _launch_of(self, array):
        reference, number = self._launches.get(id(array), (lambda: None, 0))
        return number if reference() is array else 0


@contextmanager
def _counting():
    counter = _Counter()

    def concatenated(arrays, *_, **__):
        for array in arrays if len(arrays) > 1 else ():
            counter.copy(array)

    observers = [
        (mx, "async_eval", counter.launch),
        (mx, "eval", counter.wait),
        (mx.array, "item", counter.wait),
        (mx.array, "tolist", counter.wait),
        (mx, "concatenate", concatenated),
        (mx, "stack", concatenated),
        (mx, "contiguous", counter.copy),
        (mx, "put_along_axis", lambda array, indices, values, **_: counter.copy(values)),
        (mx.array, "__setitem__", lambda array, place, values: counter.copy(values)),
    ]
    with ExitStack() as patches:
        for home, name, observe in observers:
            patches.enter_context(mock.patch.object(home, name, _observed(getattr(home, name), observe)))
        yield counter


def _observed(function, observe):
    def call(*args, **options):
        observe(*args, **options)
        return function(*args, **options)

    return call


def _count_steps(step, steps):
    with _counting() as counter:
        for _ in range(_WARM_UP_STEPS):
            step()
        counter.counts = Counts()
        for _ in range(steps):
            step()
    return counter.counts


def _prompts(streams, context):
    return [tokens_of(context + 3 * index, index) for index in range(streams)]


def count_warmlm(folder, streams, context, steps):
    """Return the counts for each token of greedy decoding, by the engine, on the code path that a GPU takes."""
    driven = Driven(folder, "stock", parallel=streams, cache_dir=folder)
    replies = [driven.submit(prompt, 2000, top_logprobs=None) for prompt in _prompts(streams, context)]
    while not all(reply.job.generated for reply in replies):
        driven.engine.step()
    counts = _count_steps(driven.engine.step, steps)
    driven.close()
    return counts.per(streams * steps)


def count_mlx_lm(folder, streams, context, steps):
    """Return the same counts for mlx-lm's `generate_step`, or for its `BatchGenerator` with several streams."""
    model, prompts = load_model(folder)[0], _prompts(streams, context)
    with hooks.uncompiled():
        if streams == 1:
            step = generate_step(mx.array(prompts[0]), model, max_tokens=2000).__next__
        else:
            generator = BatchGenerator(model, max_tokens=2000)
            generator.insert(prompts)
            step = generator.next_generated
        step()
        return _count_steps(step, steps).per(streams * steps)


def arrays_in(tree):
    """Return the MLX arrays in nested lists, tuples and dicts."""
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]
