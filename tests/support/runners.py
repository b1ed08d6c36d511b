"""Drives a runner and its KV store directly, with no engine around them."""

import random
from concurrent.futures import wait

import numpy as np

from support.engines import backend
from support.tiny import build
from warmlm.cache.prefix_cache import PrefixCache
from warmlm.inference.kv.identity import Identity
from warmlm.inference.kv.store import KVStore
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import GraphRunner

STOCK = backend("stock")  # on a GPU, or else on the code path that a GPU takes
IDENTITY = Identity("ab" * 32, "checkpoint")


def tokens_of(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def stock_runner(name, **config):
    runner = GraphRunner(build(name, **config), STOCK)
    runner.free_bytes = 2**30
    return runner


def logits_of(runner, *spans):
    outputs = runner.run(list(spans))
    runner.wait(runner.launch(list(spans), outputs))
    return [np.array(each) for each in outputs]


def state_after(runner, tokens):
    state = runner.new_state()
    logits_of(runner, Span(state, tokens, 0))
    return state


def open_store(runner, memory=2**30, root=None, identity=IDENTITY, **options):
    cache = PrefixCache(memory, None, runner.layout.row_bytes, needs_snapshots=runner.layout.needs_snapshots)
    store = KVStore(runner, cache, identity, "tiny", **options)
    if root:
        store.use_disk(root, 2**30, None)
    return store


def resume(store, tokens):
    hit = store.find(tokens, lambda: None)
    wait(hit.reads)
    return store.resume(tokens, hit)


def take_turn(runner, store, tokens):
    """Return how many tokens were cached, and the last logits."""
    state = resume(store, tokens)
    cached = state.length
    (logits,) = logits_of(runner, Span(state, tokens[cached:], 1))
    store.release(tokens, state)
    return cached, logits
