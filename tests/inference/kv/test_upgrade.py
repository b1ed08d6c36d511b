"""What an earlier release stored on disk is warm after an upgrade."""

import os
import threading

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map
from support.runners import STOCK, open_store, stock_runner, take_turn, tokens_of
from support.tiny import build, config_of

from warmlm.inference.kv.attention import LayerShape
from warmlm.inference.kv.identity import Identity, identity_of
from warmlm.inference.kv.recurrent import SlotShape, StateShape, StateView
from warmlm.inference.kv.state import Layout, SequenceCache
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import GraphRunner
from warmlm.models.families.corrections import correct

FIRST_RELEASE = Identity("cd" * 32, "")  # its files name no checkpoint
SYSTEM = tokens_of(12)
# Their files start and end at the same positions, and the last branches off in the middle of one.
CONVERSATIONS = [SYSTEM + tokens_of(30, seed) for seed in (1, 2, 3)]
CONVERSATIONS.append(CONVERSATIONS[1][:25] + tokens_of(17, 4))


def test_unchanged_arithmetic_keeps_the_identity_that_the_first_release_gave():
    shapes = tuple(LayerShape(2, 4, 4, mx.float16, window) for window in (None, 3))
    layout = Layout(shapes, True, True, True, (StateShape((SlotShape((1, 5), mx.float32), None)),))
    probe, keys = SequenceCache(None, layout), mx.arange(24).reshape(1, 2, 3, 4).astype(mx.float16)
    for layer in probe.layers:
        layer.update_and_fetch(keys, keys + 1)
    probe.recurrent[0].view = StateView((mx.ones((1, 5)), None))
    probe.move_to(3)
    identity = identity_of("files", 4, "avx2", probe)
    assert identity.digest == "a079763e104a1c808750714152a658b88cbe2c4a28a954510350df6f045a34b6"
    changed = identity_of("files", 4, "avx2", probe, "new kernels")
    assert (changed.digest != identity.digest, changed.checkpoint) == (True, identity.checkpoint)


def store_old(root, name, identity=FIRST_RELEASE, seed=0, conversations=CONVERSATIONS):
    """Store each conversation in three turns, with weights that are off by a rounding error."""
    model = build(name, seed)
    model.update(tree_map(lambda weight: weight.astype(mx.bfloat16).astype(mx.float32), model.parameters()))
    runner = GraphRunner(model, STOCK)
    store = open_store(runner, root=root, identity=identity)
    store.cache.window = 0  # it wrote every snapshot whole
    for end in (22, 32, 42):
        for tokens in conversations:
            take_turn(runner, store, tokens[:end])
    store.close().result()
    folder = root / f"kv1-{identity.digest[:16]}"
    for path in folder.iterdir():
        os.utime(path, (0, 0))  # so that only their KV tells the files' order
    return folder


def idle(store, between_steps=lambda: None):
    """Step as an idle server would, and return the number of forward passes."""
    passes = 0
    while True:
        if store.recompute_outdated(1000, store.woken.set):
            passes += 1
            between_steps()
        elif store.woken.wait(0.3):
            store.woken.clear()
        else:
            return passes


def upgraded(runner, root):
    store = open_store(runner, root=root)
    store.woken = threading.Event()
    return store


@pytest.mark.parametrize(
    ("name", "identity"),
    [("llama", FIRST_RELEASE), ("gemma3_text", FIRST_RELEASE), ("qwen3_5", Identity("cd" * 32, "checkpoint"))],
)
def test_changed_arithmetic_recomputes_every_conversation_and_drops_the_old_files(tmp_path, name, identity):
    old, runner = store_old(tmp_path, name, identity), stock_runner(name)
    idle(store := upgraded(runner, tmp_path))
    store.close().result()
    assert not old.exists()
    store, cold = upgraded(runner, tmp_path), open_store(runner, memory=0)
    for tokens in CONVERSATIONS:
        cached, logits = take_turn(runner, store, [*tokens, 7])
        assert cached == 42
        assert np.allclose(logits, take_turn(runner, cold, [*tokens, 7])[1], atol=1e-4), "no old KV is served"
    store.close().result()


@pytest.mark.parametrize("layer_types", [None, ["sliding_attention"] * 2])
def test_conversations_that_were_stored_without_the_models_window_are_recomputed(tmp_path, layer_types):
    old = store_old(tmp_path, "gemma2", Identity("cd" * 32, "checkpoint"))
    model = build("gemma2")
    correct(model, config_of("gemma2", sliding_window=8, layer_types=layer_types))
    runner = GraphRunner(model, STOCK)
    idle(store := upgraded(runner, tmp_path))
    assert not old.exists()
    cold = open_store(runner, memory=0)
    for tokens in CONVERSATIONS:
        cached, logits = take_turn(runner, store, [*tokens, 7])
        assert cached == 42
        assert np.allclose(logits, take_turn(runner, cold, [*tokens, 7])[1], atol=1e-4), "no old KV is served"
    store.close().result()


def test_requests_may_interrupt_the_upgrade_and_an_image_ends_what_can_be_recomputed(tmp_path):
    with_image = [*CONVERSATIONS[0][:35], *[2**30] * 7]
    store = open_store(runner := stock_runner("llama"), root=tmp_path, identity=FIRST_RELEASE)
    for tokens in CONVERSATIONS[1:]:
        take_turn(runner, store, tokens)
    state = store.resume([], store.find([], None))
    runner.run([Span(state, CONVERSATIONS[0], 0)])
    store.keep(with_image, state)
    store.close().result()
    store, interruptions = upgraded(runner, tmp_path), iter([True, False] * 3)
    idle(store, lambda: next(interruptions, False) and take_turn(runner, store, [1, 2]))
    assert [store.cache.resumable(tokens) for tokens in (with_image, *CONVERSATIONS[1:])] == [35, 42, 42, 42]
    store.close().result()


@pytest.mark.parametrize(("identity", "seed"), [(FIRST_RELEASE, 1), (Identity("cd" * 32, "another"), 0)])
def test_another_checkpoint_of_the_same_name_is_left_alone(tmp_path, identity, seed):
    old = store_old(tmp_path, "llama", identity, seed, CONVERSATIONS[:1])
    store = upgraded(stock_runner("llama"), tmp_path)
    assert idle(store) <= 1
    store.close().result()
    assert (len(list(old.iterdir())), list(tmp_path.iterdir())) == (3, [old])
