"""A downloaded model with the same tokenizer drafts without being asked."""

import json
import shutil
import time

import pytest
from support.engines import BACKENDS, Driven, assert_same

from warmlm.inference.engines.decode import engine
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.speculative import choose, found
from warmlm.inference.loaders import found_draft
from warmlm.inference.request import Sampling
from warmlm.models.store.inventory import StoredModel

ASK = ([1, 2, 3], 30, Sampling(temperature=0.02, seed=1))


@pytest.fixture
def downloads(monkeypatch):
    """The folders that count as downloaded. A copy of the served model is small enough, and its drafts pay."""
    folders = []

    def list_models(_):
        return [StoredModel(each.name, str(each), "download", tuple(each.iterdir())) for each in folders]

    monkeypatch.setattr(found_draft, "list_models", list_models)
    monkeypatch.setattr(found_draft, "_LARGEST_SHARE", 1)
    monkeypatch.setattr(choose, "_LEAST_LEARNING_BYTES", 0)
    monkeypatch.setattr(CostModel, "step_seconds", lambda _, rows: 1000 * (1 + 0.02 * (rows - 1)))
    monkeypatch.setattr(CostModel, "observe_decode", lambda *_, **__: None)
    return folders


def after_two_requests(driven, when_found=lambda: None):
    """Return the draft model that the engine has by then, or None."""
    drafter = driven.engine._drafter._drafters[-1]
    driven.run([9], 1)
    assert not drafter._searching
    reply = driven.submit([9], 2)
    while not reply.ended:
        driven.engine._step_for_clients()
    while not drafter._searching.done():
        time.sleep(0.01)
    when_found()
    driven.finish(reply)
    return drafter._found


@pytest.mark.parametrize("kernels", BACKENDS)
def test_it_is_loaded_when_idle_and_counted_and_changes_no_answer(tiny, downloads, kernels):
    downloads.append(tiny())
    driven = Driven(tiny(), kernels, draft="auto")
    memory = driven.handle.memory
    weights, scratch = memory.weights, memory.scratch
    assert after_two_requests(driven)
    assert weights < memory.weights < 1.5 * weights and memory.scratch > scratch
    reply = driven.run(*ASK)
    assert reply.usage.accepted > 10
    assert_same(reply, Driven(tiny(), kernels).run(*ASK), exact=kernels != "stock")


def test_a_request_that_comes_during_the_load_is_served_meanwhile(tiny, downloads, monkeypatch):
    downloads.append(tiny())
    driven, replies, generated = Driven(tiny(), draft="auto"), [], []
    monkeypatch.setattr(engine, "_LONGEST_IDLE_WORK", 0)
    load_model, warm_up = found_draft.load_model, found_draft.warm_up
    monkeypatch.setattr(
        found_draft, "load_model", lambda *a, **k: replies.append(driven.submit(*ASK)) or load_model(*a, **k)
    )
    monkeypatch.setattr(
        found_draft, "warm_up", lambda runner: generated.append(replies[0].job.generated) or warm_up(runner)
    )
    assert after_two_requests(driven) and generated[0] > 0
    assert_same(driven.finish(*replies), Driven(tiny()).run(*ASK), exact=BACKENDS[0] != "stock")


def test_another_tokenizer_a_large_model_and_a_broken_one_are_passed_over(tiny, downloads, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other")
    spec = json.loads((other / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    (other / "tokenizer.json").write_text(json.dumps(spec))
    broken = shutil.copytree(tiny(), tmp_path / "broken")
    (broken / "config.json").write_text("{")
    downloads += [other, broken, tiny(num_hidden_layers=24)]
    assert not after_two_requests(Driven(tiny(), draft="auto"))


def test_a_model_that_is_removed_before_its_load_harms_nothing(tiny, downloads, tmp_path):
    downloads.append(shutil.copytree(tiny(), tmp_path / "small"))
    driven = Driven(tiny(), draft="auto")
    assert not after_two_requests(driven, lambda: shutil.rmtree(downloads[0]))
    assert len(driven.run(*ASK).tokens) == 30


def test_it_takes_no_memory_that_a_conversation_may_need(tiny, downloads, monkeypatch):
    downloads.append(tiny())
    monkeypatch.setattr(found_draft, "_SPARE_MEMORY_SHARE", 1e-9)
    assert not after_two_requests(Driven(tiny(), draft="auto"))


def test_it_does_not_compute_a_long_prompt_for_a_short_reply(tiny, downloads, monkeypatch):
    downloads.append(tiny())
    monkeypatch.setattr(found, "_FREE_BACKLOG", 10)
    driven = Driven(tiny(), draft="auto")
    cache = after_two_requests(driven).store.cache
    prompt = list(range(10, 110))
    driven.run(prompt, 8)
    assert cache.resumable(prompt) == 0
    driven.run(prompt, 40)
    assert cache.resumable(prompt) == len(prompt)
