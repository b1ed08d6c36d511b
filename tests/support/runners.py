"""Drives a runner and its KV store directly, with no engine around them."""

import random
import time
from concurrent.futures import wait

import numpy as np

from support.engines import backend
from support.tiny import build
from warmlm.cache.identity import Identity
from warmlm.inference.kv.store import KVStore, MemoryLimits
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import GraphRunner
from warmlm.origin import Origin

STOCK = backend("stock")  # on a GPU, or else on the code path that a GPU takes
IDENTITY = Identity(Origin("tiny", "checkpoint", "files"), "stock", "1")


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


def open_store(runner, memory=2**30, root=None, identity=IDENTITY, disk=2**30, **limits):
    store = KVStore(runner, MemoryLimits(memory, **limits), identity)
    if root:
        store.use_disk(root, disk, None)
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


def idle(store, between_steps=lambda: None, max_tokens=1000):
    """Recompute stored conversations as an idle server would, and return the number of forward passes."""
    passes, deadline = 0, time.monotonic() + 30
    while time.monotonic() < deadline:
        if store.recompute_outdated(max_tokens, lambda: None):
            passes += 1
            between_steps()
        elif store._recomputer._steps.gi_frame is None:  # it has ended
            return passes
        else:
            time.sleep(0.001)
    raise AssertionError("the recomputing never ended")
