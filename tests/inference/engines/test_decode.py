"""Batching, drafts, faults, and staying near what mlx-lm does on a GPU."""

import json
import random
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.engines import BACKENDS, Driven, assert_same
from support.tiny import config_of

from warmlm.errors import RequestError, StartupError
from warmlm.inference import job_queue
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.speculative.draft_model import ModelDrafter
from warmlm.inference.engines.decode.speculative.lookup import Lookup
from warmlm.inference.events import Failure
from warmlm.inference.request import Sampling
from warmlm.models.families.dflash import DFlash, DFlashConfig

TOKENS = random.Random(0).choices(range(256), k=40)


@pytest.fixture
def always_draft(monkeypatch):
    """On a tiny model drafts don't pay, and the engine would soon see that."""
    monkeypatch.setattr(CostModel, "draft_lengths", lambda _, chances, cost: [min(len(each), 3) for each in chances])
    monkeypatch.setattr(ModelDrafter, "_is_worth_going_on", lambda _, confidences: len(confidences) < 3)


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


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("draft", ["none", "lookup", "model", "dflash"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_the_answer_is_the_same_alone_or_batched_with_any_drafter(tiny, dflash, always_draft, name, draft, kernels):
    few = dict.fromkeys(range(3), 8.0)  # so that guesses are often right, and often wrong
    asks = [
        (
            TOKENS[: 5 + 7 * index],
            12 + index,
            Sampling(temperature=index % 2 * 2, seed=index, logit_bias=few, frequency_penalty=0.1 * (index > 1)),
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
    assert driven.served.info.mode == {"none": "baseline", "model": "draft"}.get(draft, draft)
    drafted, accepted = (sum(getattr(reply.usage, name) for reply in replies) for name in ("drafted", "accepted"))
    if draft == "none":
        assert drafted == accepted == 0
    else:
        assert drafted > accepted  # so some drafts were undone
    if draft == "lookup":
        assert accepted > 0


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_a_model_drafting_for_itself_is_always_right(tiny, always_draft, monkeypatch, name):
    monkeypatch.setattr(Lookup, "chances", lambda _: [])
    driven = Driven(tiny(name), draft=str(tiny(name)))
    for prompt in (TOKENS, TOKENS + TOKENS):
        usage = driven.run(prompt, 41).usage
        assert (usage.drafted, usage.accepted) == (30, 30)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_cache_hit_restores_what_dflash_reads(tiny, dflash, tmp_path, kernels):
    def block_logits():
        driven = Driven(tiny(), kernels, draft=str(dflash), cache_dir=tmp_path, cache_disk=10**8)
        assert (driven.served.info.runner == "plan") == (kernels != "stock")
        reply = driven.submit(TOKENS)
        while not reply.job.generated:
            driven.engine.step()
        with driven.engine.runner.building():
            logits = np.array(driven.engine.runner.model.block_logits(driven.engine.scheduler.sequences[0].state, 7, 4))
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
    tokens = [*source, 1]
    lookup = Lookup(tokens, 8)
    tokens += source[:20]
    assert (len(lookup.chances()), lookup.continuation(3)) == (8, source[20:23])
    tokens += [7, 8]
    assert lookup.chances() == []
    tokens += source[21:24]
    assert lookup.chances() and lookup.continuation(2) == source[24:26]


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
    monkeypatch.setattr(job_queue, "QUEUE_LIMIT", 2)
    driven = Driven(tiny(), parallel=1)
    greedy, modest = driven.submit([1], 1, n=50), driven.submit([2], 1)
    with pytest.raises(RequestError) as refusal:
        driven.submit([3])
    while not modest.ended:
        driven.engine.step()
    assert (refusal.value.status, greedy.job.finished_choices) == (503, 1)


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
