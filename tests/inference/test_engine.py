"""Batching, drafts, faults, and staying near what mlx-lm does on a GPU."""

import io
import json
import random
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model
from support.engines import BACKENDS, Driven, assert_same, backend, needs_kernels
from support.tiny import CONFIGS, build, config_of

from warmlm.errors import RequestError, StartupError
from warmlm.inference.engines.decode import scheduler
from warmlm.inference.engines.decode.cost_model import Pacing
from warmlm.inference.engines.decode.speculative.lookup import Lookup
from warmlm.inference.events import Failure
from warmlm.inference.request import Sampling
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels import hooks
from warmlm.kernels.backend import native
from warmlm.models.families.dflash import DFlash, DFlashConfig

TOKENS = random.Random(0).choices(range(256), k=40)


@pytest.fixture
def always_draft(monkeypatch):
    """On a tiny model drafts don't pay, and the engine would soon see that."""
    monkeypatch.setattr(Pacing, "draft_lengths", lambda _, chances, cost: [min(len(each), 3) for each in chances])


@pytest.fixture(scope="module")
def dflash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dflash")
    own = {"target_layer_ids": [0, 1], "mask_token_id": 319}
    config = config_of(
        "qwen3", architectures=["DFlashDraftModel"], num_target_layers=2, block_size=4, dflash_config=own
    )
    mx.save_safetensors(
        str(folder / "model.safetensors"), dict(tree_flatten(DFlash(DFlashConfig.from_dict(config)).parameters()))
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits_of(runner, *spans):
    outputs = runner.run(list(spans))
    runner.wait(runner.launch(list(spans), outputs))
    return [np.array(each) for each in outputs]


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_are_mlx_lms(name, kernels):
    with hooks.uncompiled():
        expected = np.array(build(name)(mx.array([TOKENS]))[0])
    runner = PlanRunner(build(name), backend(kernels))
    state, other = runner.new_state(), runner.new_state()
    (first,) = logits_of(runner, Span(state, TOKENS[:30], 5))
    _, rest = logits_of(runner, Span(other, [1, 2], 2), Span(state, TOKENS[30:], 10))
    tolerance = 1e-4 if kernels == "stock" else 3e-3  # our KV is f16
    assert np.abs(np.concatenate([first, rest]) - expected[25:]).max() < tolerance * np.abs(expected).max()
    assert bool(runner.plan) == (kernels != "stock" and name in ("llama", "qwen3", "gemma3_text"))
    assert runner.shares_passes == (name in ("llama", "qwen3", "gemma3_text", "gpt_oss"))


@needs_kernels
@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss", "qwen3_5", "lfm2", "mamba"])
def test_logits_have_the_same_bits_in_any_chunks_batch_and_threads(tiny, name, bits):
    runner = Driven(tiny(name), quantize=bits).engine.runner
    (whole,) = logits_of(runner, Span(runner.new_state(), TOKENS, 40))
    for threads, size in ((1, 1), (3, 7)):
        native().set_threads(threads)
        state, other = runner.new_state(), runner.new_state()
        chunks = [TOKENS[start : start + size] for start in range(0, 40, size)]
        parts = [logits_of(runner, Span(other, [4, 5], 1), Span(state, chunk, len(chunk)))[1] for chunk in chunks]
        assert np.concatenate(parts).tobytes() == whole.tobytes()


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_sliding_window_is_bounded_and_right_after_it_slides(kernels):
    tokens = TOKENS * 18
    with hooks.uncompiled():
        expected = np.array(build("gemma3_text")(mx.array([tokens]))[0, -1])
    runner = PlanRunner(build("gemma3_text"), backend(kernels))
    state = runner.new_state()
    for start in range(0, len(tokens), 20):
        (logits,) = logits_of(runner, Span(state, tokens[start : start + 20], 1))
    assert np.abs(logits[0] - expected).max() < 3e-3 * np.abs(expected).max()
    assert state.layers[0].keys.shape[2] < 300


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("draft", ["none", "lookup", "model", "dflash"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_the_answer_is_the_same_alone_or_batched_with_any_drafter(tiny, dflash, always_draft, name, draft, kernels):
    few = dict.fromkeys(range(3), 8.0)  # so that guesses are often right, and often wrong
    asks = [
        (
            TOKENS[: 5 + 7 * index],
            12 + index,
            Sampling(temperature=index % 2, seed=index, logit_bias=few, frequency_penalty=0.1 * (index > 1)),
        )
        for index in range(4)
    ]
    plain = Driven(tiny(name), kernels, cache_memory=0)
    drafter = {"model": str(tiny(name)), "dflash": str(dflash)}.get(draft, draft)
    driven, replies = Driven(tiny(name), kernels, draft=drafter, parallel=3), []
    for ask in asks:
        replies.append(driven.submit(*ask))
        driven.engine.step()
        driven.engine.step()
    driven.finish(*replies)
    for reply, ask in zip(replies, asks, strict=True):
        assert_same(reply, plain.run(*ask), exact=kernels != "stock")
    assert driven.served.mode == {"none": "baseline", "model": "draft"}.get(draft, draft)
    drafted, accepted = (sum(getattr(reply.usage, name) for reply in replies) for name in ("drafted", "accepted"))
    assert drafted > accepted >= (draft == "lookup") or drafted == 0 == (draft != "none")


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_a_model_drafting_for_itself_is_always_right(tiny, always_draft, name):
    driven = Driven(tiny(name), draft=str(tiny(name)))
    for prompt in (TOKENS, TOKENS + TOKENS):
        usage = driven.run(prompt, 41).usage
        assert (usage.drafted, usage.accepted) == (30, 30)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_cache_hit_restores_what_dflash_reads(tiny, dflash, tmp_path, kernels):
    def block_logits():
        driven = Driven(tiny(), kernels, draft=str(dflash), cache_dir=tmp_path, cache_disk=10**8)
        assert bool(driven.engine.runner.plan) == (kernels != "stock")
        reply = driven.submit(TOKENS)
        while not reply.job.generated:
            driven.engine.step()
        with driven.engine.runner.building():
            logits = np.array(driven.engine.runner.model.block_logits(driven.engine.scheduler.running[0].state, 7, 4))
        driven.finish(reply)
        driven.close()
        return logits, reply.usage.cached_tokens

    (cold, before), (warm, after) = block_logits(), block_logits()
    assert (before, after, cold.shape) == (0, 39, (3, 320))
    assert np.allclose(cold, warm, atol=1e-5)


def test_a_drafter_that_does_not_match_is_refused(tiny, dflash, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other")
    spec = json.loads((other / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (other / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(StartupError, match="another tokenizer"):
        Driven(tiny(), draft=str(other))
    with pytest.raises(StartupError, match="another size"):
        Driven(tiny(num_hidden_layers=3), draft=str(dflash))


def test_lookup_finds_its_place_again_after_an_edit():
    source = list(range(100, 160))
    tokens = [*source, 1, *source[:20]]
    lookup = Lookup(tokens[:61], 8)
    lookup._tokens = tokens
    assert (len(lookup.chances()), lookup.continuation(3)) == (8, source[20:23])
    tokens += [7, 8]
    assert lookup.chances() == []
    tokens += source[21:24]
    assert lookup.chances() and lookup.continuation(2) == source[24:26]


@pytest.mark.parametrize(
    ("row_cost", "rate", "drafting", "lengths"),
    [
        (0.01, 0.95, 0, range(14, 17)),
        (0.2, 0.7, 0, range(2, 5)),
        (0.2, 0.1, 0, [0]),
        (1, 0.95, 0, [0]),
        (0.01, 0.7, 0.8, [0]),
    ],
)
def test_the_draft_length_follows_acceptance_and_measured_cost(row_cost, rate, drafting, lengths):
    pacing = Pacing(1)
    for rows in (1, 2, 4, 8, 16, 32) * 40:
        pacing.observe_step(rows, 1 + row_cost * (rows - 1))
    assert pacing.draft_lengths([[rate**n for n in range(1, 17)]], lambda length: drafting * length)[0] in lengths


def test_a_prefill_is_cut_to_a_few_of_a_streams_steps():
    pacing = Pacing(0.03)
    pacing.observe_chunk(100, 0.8, full=True)
    assert (pacing.chunk_tokens(decoding=0), pacing.chunk_tokens(decoding=1)) == (125, 22)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_shared_prefix_and_n_choices_are_prefilled_once(tiny, script, name):
    driven, prefix = Driven(tiny(name)), TOKENS * 10
    script.passes.clear()
    driven.finish(*(driven.submit([*prefix, first, 9], 1) for first in range(3)))
    assert script.computed == len(prefix) + 3 * 2
    script.passes.clear()
    reply = driven.run([0, *prefix], 6, Sampling(seed=1), n=4)
    assert script.computed == len(prefix) + 4 * 6
    assert (len({reply.text(choice) for choice in range(4)}), reply.usage.prompt_tokens) == (4, 401)


def test_decoding_goes_on_through_a_prefill_and_a_short_prompt_gets_past_a_long_one(tiny):
    driven = Driven(tiny())
    stream = driven.submit([1], 1000)
    driven.engine.step()
    long, short = driven.submit(TOKENS * 90, 1), driven.submit([2, 3], 1)
    for step in range(1, 4):
        driven.engine.step()
        assert stream.job.generated == 1 + step
    assert (short.ended, long.ended) == (True, False)


def test_the_queue_is_fair_and_bounded(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "QUEUE_LIMIT", 2)
    driven = Driven(tiny(), parallel=1)
    greedy, modest = driven.submit([1], 1, n=50), driven.submit([2], 1)
    with pytest.raises(RequestError) as refusal:
        driven.submit([3])
    while not modest.ended:
        driven.engine.step()
    assert (refusal.value.status, greedy.job.finished) == (503, 1)


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("steps", [0, 1, 8], ids=["queued", "prefill", "decode"])
def test_a_cancel_stops_the_work_within_a_step(tiny, script, kernels, steps):
    driven = Driven(tiny(), kernels)
    reply = driven.submit(TOKENS * 8, 1000)
    for _ in range(steps):
        driven.engine.step()
    reply.job.cancel()
    script.passes.clear()
    assert (driven.engine.step(), script.passes, reply.ended) == (False, [], True)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_fault_fails_its_step_and_nothing_else(tiny, script, kernels):
    expected, driven = Driven(tiny(), kernels).run(TOKENS), Driven(tiny(), kernels, parallel=1)
    doomed, queued = driven.submit(TOKENS), driven.submit(TOKENS)
    for _ in range(3):
        driven.engine.step()
    script.faults.append(MemoryError())
    driven.finish(doomed, queued)
    assert isinstance(doomed.events[-1], Failure) and doomed.events[-1].error.status == 500
    assert_same(queued, expected, exact=True)


def test_a_stock_step_costs_no_more_syncs_than_mlx_lms_and_runs_ahead(tiny, monkeypatch):
    """This is the path that Metal takes. No Mac runs these tests, so they hold it to mlx-lm's own shape."""
    calls = []

    def counted(name):
        real = getattr(mx, name)

        def call(*arrays):
            graph = io.StringIO()
            mx.export_to_dot(graph, *(leaf for _, leaf in tree_flatten(arrays) if isinstance(leaf, mx.array)))
            calls.append((name, graph.getvalue().count("shape=rectangle")))
            return real(*arrays)

        return call

    def one_step(advance):
        for _ in range(6):
            calls.clear()
            advance()
        return list(calls)

    folder = tiny(dtype="bfloat16")
    driven = Driven(folder, "stock", draft="lookup")
    driven.submit(list(range(20)), 100, Sampling(temperature=0, logit_bias={}), top_logprobs=None)
    monkeypatch.setattr(Lookup, "chances", lambda _: [])
    for name in ("eval", "async_eval"):
        monkeypatch.setattr(mx, name, counted(name))
    ours = one_step(driven.engine.step)
    with hooks.uncompiled():
        theirs = one_step(generate_step(mx.arange(20), load_model(folder)[0]).__next__)
    # mlx-lm's one sync is its `item()`. Ours waits for the pass before, and so finds nothing left to schedule.
    assert [name for name, _ in ours] == ["async_eval", "eval"] and ours[1][1] == 0
    assert 50 < ours[0][1] <= sum(ops for _, ops in theirs)
    assert driven.engine.runner.layout.shapes[0].dtype == mx.bfloat16


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
def test_stock_bf16_gives_mlx_lms_tokens_and_caches_them(tiny, name):
    folder = tiny(name, dtype="bfloat16")
    with hooks.uncompiled():
        expected = [token for token, _ in generate_step(mx.array(TOKENS[:6]), load_model(folder)[0], max_tokens=6)]
    driven = Driven(folder, "stock")
    cold, warm = driven.run(TOKENS[:6], 6), driven.run(TOKENS[:6], 6)
    assert (cold.tokens, warm.tokens, warm.usage.cached_tokens) == (expected, expected, 5)
