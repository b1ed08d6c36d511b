"""The cache with real models of each cache class."""

import gc
import logging
import random
import shutil

import mlx.core as mx
import pytest
from mlx_lm.models import llama
from mlx_lm.models.cache import KVCache
from support.engines import BACKENDS, Driven, assert_same
from support.tiny import THINKING

from warmlm.cache.rows import MemorySegment
from warmlm.chat.prompts.prompt import Prompt
from warmlm.inference.kv.attention import KVLayer
from warmlm.inference.request import Sampling

CLASSES = ["llama", "gemma3_text", "gpt_oss", "qwen3_5", "lfm2", "mamba"]


def fresh(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("name", CLASSES)
def test_warm_equals_cold_whatever_came_before(tiny, tmp_path, name, kernels):
    chance, folder = random.Random(name), tiny(name)
    options = {"kernels": kernels, "cache_dir": tmp_path, "cache_disk": 10**8, "draft": "lookup"}
    cold, warm = Driven(folder, kernels, cache_memory=0), Driven(folder, **options)
    histories, reused = [[1, 2, 3]], 0
    for step in range(40):
        action = chance.choice(
            ["extend", "extend", "edit", "branch", "cancel", "evict", "restart" if step % 2 else "extend"]
        )
        tokens = list(chance.choice(histories[-4:]))
        if action == "edit":
            tokens[chance.randrange(len(tokens))] = chance.randrange(256)
        elif action == "branch":
            del tokens[chance.randrange(len(tokens)) :]
        elif action == "evict":
            warm.cache.memory.make_room(warm.cache.memory.budget - warm.cache.memory.nbytes // 2, ())
        elif action == "restart":
            warm.close()
            warm = Driven(folder, **options)
        tokens += chance.choices(range(4), k=chance.randint(1, 12))
        prompt = Prompt(tokens, snapshot_points=tuple(sorted({chance.randrange(len(tokens)), len(tokens) - 1})))
        if action == "cancel":
            abandoned = warm.submit(prompt)
            for _ in range(chance.randint(1, 4)):
                warm.engine.step()
            abandoned.job.cancel()
            warm.finish(abandoned)
        sampling = Sampling(temperature=step % 2, seed=step)
        reply = warm.run(prompt, 5, sampling)
        assert_same(reply, cold.run(prompt, 5, sampling), exact=kernels != "stock")
        warm.cache.memory.check()
        warm.cache.disk.tree.check()
        histories.append(tokens + reply.tokens)
        reused += reply.usage.cached_tokens
    warm.close()
    assert reused > sum(map(len, histories)) / 3


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("name", CLASSES)
def test_a_conversation_pays_only_for_what_changed(tiny, script, tmp_path, name, kernels):
    options = {"kernels": kernels, "cache_dir": tmp_path, "cache_disk": 10**8}
    driven, system = Driven(tiny(name), **options), "You help. " * 10

    def ask(*turns):
        return driven.run(driven.prompt(*turns, system=system), ignore_eos=False)

    script.say(driven.served, "ok")
    first = ask("One?")
    second = ask("One?", "ok", "Two?")
    assert second.usage.cached_tokens == first.usage.prompt_tokens + first.usage.completion_tokens - 1
    opening = len("_assistant\n")
    assert fresh(ask("One?", "ok", "Two?")) <= opening, "regenerate"
    assert fresh(ask("One?", "ok", "Six?")) <= len("Six?_\n") + opening, "edit"
    assert fresh(ask("Other")) <= len("Other_\n") + opening, "the system prompt is shared"
    driven.close()
    driven = Driven(tiny(name), **options)
    third = ask("One?", "ok", "Two?", "ok", "Three?")
    assert third.usage.cached_tokens == second.usage.prompt_tokens + second.usage.completion_tokens - 1
    driven.close()


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_reply_is_reused_as_it_was_sampled_even_after_a_restart(tiny, script, tmp_path, name):
    driven = Driven(tiny(name), cache_dir=tmp_path, cache_disk=10**8)
    script.say(driven.served, "Yes", ".", "\n\n", "t", "he end")
    first = driven.run(driven.prompt("Q"), 20, ignore_eos=False)
    driven.close()
    driven = Driven(tiny(name), cache_dir=tmp_path, cache_disk=10**8)
    prompt = driven.prompt("Q", first.text(), "More")
    second = driven.run(prompt)
    assert second.usage.prompt_tokens == len(prompt.tokens) + 3
    assert second.usage.cached_tokens == first.usage.prompt_tokens + first.usage.completion_tokens - 1


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_template_that_drops_past_thinking_recomputes_only_from_there(tiny, script, name):
    driven = Driven(tiny(name, template=THINKING))
    script.say(driven.served, "hmm</think>ok")
    first = driven.run(driven.prompt("A long question. " * 5), 30, ignore_eos=False)
    second = driven.run(driven.prompt("A long question. " * 5, first.text(), "More"))
    assert second.usage.cached_tokens >= first.usage.prompt_tokens - len("_assistant\n<think>\n")


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_a_cancelled_prefill_resumes(tiny, script, name):
    driven, tokens = Driven(tiny(name)), [5, 6, 7] * 300
    script.passes.clear()
    abandoned = driven.submit(tokens)
    driven.engine.step()
    abandoned.job.cancel()
    driven.finish(abandoned)
    assert 0 < (done := script.computed) < len(tokens)
    assert driven.run(tokens).usage.cached_tokens == done


@pytest.mark.parametrize("kernels", BACKENDS)
def test_two_hundred_turns_stay_within_a_small_budget(tiny, kernels):
    folder = tiny(num_attention_heads=2, intermediate_size=32)  # most of each prompt is computed again
    driven, tokens = Driven(folder, kernels, cache_memory=100_000), []
    before = mx.get_active_memory()
    for turn in range(200):
        tokens = [*tokens, *[turn] * 2]
        tokens += driven.run(tokens, 2).tokens
        assert driven.engine.store.nbytes <= 100_000 + 512
    mx.clear_cache()
    assert mx.get_active_memory() + mx.get_cache_memory() - before <= 100_000


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("name", ["llama", "gpt_oss", "lfm2"])
def test_kv_is_freed_without_waiting_for_the_garbage_collector(tiny, name, kernels):
    def alive():
        return sum(isinstance(each, KVLayer | MemorySegment) for each in gc.get_objects())

    driven = Driven(tiny(name), kernels, cache_memory=20_000, draft=str(tiny(name)))
    gc.collect()
    gc.disable()
    try:
        before = alive()
        driven.finish(*(driven.submit([first] * 30, n=2) for first in range(4)))
        driven.cache.memory.make_room(20_000, ())
        assert alive() <= before + len(driven.engine.runner.layout.shapes)  # the spare buffers
    finally:
        gc.enable()


def test_a_cache_class_that_we_do_not_know_runs_correctly_and_uncached(tiny, monkeypatch):
    expected = Driven(tiny(), "stock").run([1, 2, 3] * 5)
    monkeypatch.setattr(
        llama.Model, "make_cache", lambda model: [type("Novel", (KVCache,), {})() for _ in model.layers]
    )
    driven = Driven(tiny(), "stock", draft="lookup")
    for _ in range(2):
        assert_same(reply := driven.run([1, 2, 3] * 5), expected, exact=False)
        assert (reply.usage.cached_tokens, driven.served.info.mode) == (0, "baseline")


def test_the_disk_never_serves_another_model(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")

    def cached(**options):
        driven = Driven(folder, cache_dir=tmp_path / "kv", cache_disk=10**8, **options)
        reply = driven.run([9] * 30)
        driven.close()
        return reply.usage.cached_tokens

    assert (cached(), cached(), cached(quantize=8)) == (0, 29, 0)
    assert len(BACKENDS) == 1 or cached(kernels="stock") == 0
    shutil.copy(tiny(rope_theta=500.0) / "config.json", folder)
    assert cached() == 0
    shutil.copy(tiny(seed=1) / "model.safetensors", folder)
    assert cached() == 0


def test_the_log_line_says_where_tokens_came_from_and_what_changed_but_no_text(tiny, caplog):
    driven = Driven(tiny())
    driven.run(driven.prompt("secret", "reply", "first"))
    with caplog.at_level(logging.INFO, "warmlm"):
        reply = driven.run(driven.prompt("secret", "reply", "second"))
    (line,) = caplog.messages
    assert f"({reply.usage.cached_tokens} from memory, 0 from disk, first change in messages[2])" in line
    assert "secret" not in line
