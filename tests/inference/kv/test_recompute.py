"""Conversations that were stored with other arithmetic are recomputed while the server is idle."""

import gc
import os
import weakref
from dataclasses import replace

import numpy as np
import pytest
from support.runners import IDENTITY, idle, open_store, state_after, stock_runner, take_turn, tokens_of

from warmlm.cache import folder

OLD = replace(IDENTITY, arithmetic="0")
SYSTEM = tokens_of(12)
CONVERSATIONS = [SYSTEM + tokens_of(30, seed) for seed in (1, 2, 3)]
CONVERSATIONS.append(CONVERSATIONS[1][:25] + tokens_of(17, 4))  # it branches off in the middle of a file


def store_old(root, name="llama", identity=OLD, conversations=CONVERSATIONS):
    """Store each conversation in three turns. Other weights stand for other arithmetic."""
    runner = stock_runner(name, seed=1)
    store = open_store(runner, root=root, identity=identity)
    for end in (22, 32, None):
        for tokens in conversations:
            take_turn(runner, store, tokens[:end])
    store.close().result()
    return folder.model_folder(root, identity)


def cached(runner, root, conversations=CONVERSATIONS, identity=IDENTITY):
    store = open_store(runner, root=root, identity=identity)
    return [store.cache.resumable(tokens) for tokens in conversations]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5", "mamba"])
def test_every_conversation_is_recomputed_once_and_the_old_files_go(tmp_path, name):
    old = store_old(tmp_path, name, replace(OLD, origin=replace(OLD.origin, name="since renamed")))
    runner = stock_runner(name)
    idle(store := open_store(runner, root=tmp_path))
    store.close().result()
    assert not old.exists()
    store, cold = open_store(runner, root=tmp_path), open_store(runner, memory=0)
    assert (idle(store), store.cache.resumable(CONVERSATIONS[0][:32])) == (0, 32)
    for tokens in CONVERSATIONS:
        length, logits = take_turn(runner, store, [*tokens, 7])
        assert length == 42
        assert np.allclose(logits, take_turn(runner, cold, [*tokens, 7])[1], atol=1e-4), "no old KV is served"
    store.close().result()


@pytest.mark.parametrize(
    "other",
    [
        replace(OLD, origin=replace(OLD.origin, calibrated=True)),
        replace(OLD, origin=replace(OLD.origin, quantize=8)),
        replace(OLD, origin=replace(OLD.origin, files="other")),
        replace(OLD, kv_bits=8),
        replace(OLD, backend="metal"),
        replace(OLD, is_draft=True),
    ],
)
def test_another_models_conversations_are_left_alone(tmp_path, other):
    old = store_old(tmp_path, identity=other, conversations=CONVERSATIONS[:1])
    store = open_store(stock_runner("llama"), root=tmp_path)
    assert idle(store) == 0
    store.close().result()
    assert (len(folder.list_files(old)), folder.model_folders(tmp_path)) == (3, [old])


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_requests_may_interrupt_and_an_image_ends_what_can_be_recomputed(tmp_path, name):
    long, with_image = tokens_of(300, 9), [*CONVERSATIONS[0][:35], *[2**30] * 7]
    old, runner = store_old(tmp_path, name, conversations=[long]), stock_runner(name)
    store = open_store(runner, root=tmp_path, identity=OLD)
    store.keep(with_image, state_after(runner, CONVERSATIONS[0]), snapshot=True)
    store.close().result()
    store = open_store(runner, root=tmp_path)
    idle(store, lambda: take_turn(runner, store, [1, 2]))
    store.close().result()
    assert (cached(runner, tmp_path, [long, with_image]), old.exists()) == ([300, 35], False)


def test_a_conversation_that_fails_is_skipped_and_waits_for_the_next_start(tmp_path, monkeypatch, caplog):
    def prefill(state, tokens):
        if tokens == CONVERSATIONS[2][32:]:
            raise RuntimeError("out of luck")
        real(state, tokens)

    old, runner = store_old(tmp_path, "lfm2"), stock_runner("lfm2")
    real = runner.prefill
    with monkeypatch.context() as patch:
        patch.setattr(runner, "prefill", prefill)
        idle(store := open_store(runner, root=tmp_path))
        store.close().result()
    assert sum("out of luck" in record.message for record in caplog.records) == 1
    assert (cached(runner, tmp_path), cached(runner, tmp_path, identity=OLD)) == ([42, 42, 32, 42], [0, 0, 42, 0])
    idle(store := open_store(runner, root=tmp_path))
    store.close().result()
    assert (cached(runner, tmp_path), old.exists()) == ([42] * 4, False)


@pytest.mark.parametrize("obstacle", ["a full disk", "a short context"])
def test_old_files_stay_until_the_whole_conversation_is_on_disk_again(tmp_path, monkeypatch, obstacle):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    store_old(tmp_path)
    if obstacle == "a full disk":
        monkeypatch.setattr(os, "replace", refuse)
    store = open_store(runner := stock_runner("llama"), root=tmp_path)
    idle(store, max_tokens=30 if obstacle == "a short context" else 1000)
    store.close().result()
    assert cached(runner, tmp_path, identity=OLD) == [42] * 4


def test_recomputing_a_full_folder_does_not_push_out_another_model(tmp_path):
    other = replace(OLD, kv_bits=8)
    conversations = [tokens_of(42, seed) for seed in range(8)]
    store_old(tmp_path, identity=other)
    store_old(tmp_path, conversations=conversations)
    full = sum(each.nbytes for each in folder.summarise(tmp_path))
    store = open_store(runner := stock_runner("llama"), root=tmp_path, disk=int(1.1 * full))
    idle(store)
    store.close().result()
    assert cached(runner, tmp_path, conversations) + cached(runner, tmp_path, identity=other) == [42] * 12


def test_a_store_that_closes_while_it_recomputes_frees_the_model_at_once(tmp_path):
    store_old(tmp_path)
    store = open_store(runner := stock_runner("llama"), root=tmp_path)
    while not store.recompute_outdated(1000, lambda: None):
        pass
    model = weakref.ref(runner)
    gc.disable()
    try:
        store.close().result()
        del store, runner
        assert model() is None
    finally:
        gc.enable()
