"""Several models on one thread and within one memory budget. The tests turn the loop themselves."""

import itertools
import math
from types import SimpleNamespace

import pytest
from support.engines import Driven, assert_same

from warmlm import machine
from warmlm.errors import StartupError
from warmlm.inference.engines.decode.parts import warm_up
from warmlm.inference.events import Failure
from warmlm.inference.manager import ModelManager
from warmlm.inference.time_share import TimeShare

PROMPT = list(range(40, 80))


class Machine:
    """A manager whose budget has nothing in it but the models, with `room` bytes for all of them."""

    def __init__(self, monkeypatch, tiny):
        self.manager = ModelManager()
        self.tiny = tiny
        self.room = 2**30
        monkeypatch.setattr(machine, "own_bytes", lambda: 1)
        monkeypatch.setattr("warmlm.inference.manager.memory_margin", lambda limit: limit - self.room)
        monkeypatch.setattr("warmlm.inference.manager.release_memory", lambda: None)  # collecting is slow
        # Every step counts the same, so that the turns don't depend on what else the machine does.
        monkeypatch.setattr(
            "warmlm.inference.time_share.time", SimpleNamespace(perf_counter=itertools.count().__next__)
        )
        probe = Driven(tiny(), max_seq_len=1000)
        self.weights = probe.served.weight_bytes
        runner = probe.engine.runner
        self.kv = runner.footprint(warm_up(runner)[0]).of

    def add(self, seed, evictable=True, **settings):
        return Driven(self.tiny(seed=seed), manager=self.manager, evictable=evictable, max_seq_len=1000, **settings)

    def finish(self, *replies):
        for _ in range(100_000):
            if all(reply.ended for reply in replies):
                return replies[0]
            self.manager.turn()
            accounts = self.manager.budget.accounts
            assert sum(each.weights + each.reserved + each.cached for each in accounts) <= self.room
        raise AssertionError("the replies never ended")


@pytest.fixture
def box(monkeypatch, tiny):
    return Machine(monkeypatch, tiny)


def test_models_that_fit_together_stay_loaded_and_take_turns(box):
    first, second = box.add(1), box.add(2)
    alone = box.finish(first.submit(PROMPT, 200))
    long, short = first.submit(PROMPT, 200), second.submit(PROMPT, 5)
    box.finish(short)
    assert 0 < long.job.generated < 200
    assert_same(box.finish(long), alone, exact=True)
    assert (first.served.loaded, second.served.loaded, short.tokens != long.tokens[:5]) == (True, True, True)


def test_the_least_recently_used_leaves_and_comes_back_warm_from_disk(box, tmp_path):
    box.room = 2 * box.weights + box.kv(330)
    assert box.room < 3 * box.weights
    disk = {"cache_dir": tmp_path, "cache_disk": 10**8}
    first, second = box.add(1, **disk), box.add(2, **disk)
    cold = box.finish(second.submit(PROMPT))
    box.finish(first.submit(PROMPT))
    box.add(3, **disk)
    assert (first.served.loaded, second.served.loaded) == (True, False)
    warm = box.finish(second.submit(PROMPT))
    assert_same(warm, cold, exact=True)
    assert warm.usage.cached_tokens == len(PROMPT) - 1


def test_a_busy_model_is_not_unloaded_and_cannot_keep_another_waiting_for_ever(box):
    box.room = box.weights + box.kv(330)
    assert box.room < 2 * box.weights
    first, second = box.add(1), box.add(2)
    order = []
    replies = {}
    for name, model in (("running", first), ("other model", second), ("later", first)):
        replies[name] = model.submit(PROMPT, 30)
        replies[name].job.sink = lambda event, name=name: (replies[name].events.append(event), order.append(name))
        if name == "running":
            while not replies[name].job.generated:
                box.manager.turn()
    box.finish(*replies.values())
    assert list(dict.fromkeys(order)) == ["running", "other model", "later"]
    assert [reply.usage.completion_tokens for reply in replies.values()] == [30, 30, 30]


def test_a_stream_goes_on_while_another_model_loads(box):
    stream = box.add(1).submit(PROMPT, 900)
    box.manager.turn()
    before = stream.job.generated
    second = box.add(2)
    assert second.served.loaded and stream.job.generated > before + 10


def test_models_that_may_not_be_unloaded_share_the_limit(box):
    box.room = 2 * box.weights + box.kv(600) + 1  # and the byte of overhead
    first, second = box.add(1, evictable=False), box.add(2, evictable=False)
    assert (first.served.prompter.maximum + 1, second.served.prompter.maximum + 1) == (1000, 600)
    both = [model.submit(PROMPT * 10, 100) for model in (first, second)]
    box.finish(*both)
    assert [reply.usage.completion_tokens for reply in both] == [100, 100]
    refused = box.finish(first.submit(PROMPT * 20)).events[-1]
    assert isinstance(refused, Failure) and "--memory-limit" in str(refused.error)
    assert box.finish(first.submit(PROMPT)).usage.completion_tokens == 8


def test_a_model_that_can_never_fit_is_refused_and_nothing_leaves_for_it(box, tiny):
    box.room = box.weights + box.kv(1000)
    first = box.add(1)
    with pytest.raises(StartupError, match="--memory-limit"):
        Driven(tiny(num_hidden_layers=12), manager=box.manager, evictable=True)
    assert first.served.loaded


def test_keep_alive_unloads_once_and_is_then_forgotten(box):
    model = box.add(1)
    assert box.manager.turn() is None and model.served.expires_in == math.inf
    reply = model.submit(PROMPT)
    model.served.keep_alive(0)
    box.finish(reply)
    box.manager.turn()
    assert (reply.usage.completion_tokens, model.served.loaded, model.served.weight_bytes) == (8, False, 0)
    box.finish(model.submit(PROMPT))
    assert box.manager.turn() is None and model.served.loaded


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_an_idle_prefill_makes_way_for_clients_and_then_leaves_its_prompt_warm(tiny, script, name):
    model = Driven(tiny(name))
    expected = model.served.prompter.text(PROMPT * 20)
    model.served.prefill_when_idle(expected, "")
    model.engine.step()
    assert not model.engine.busy and 0 < script.computed < 800
    script.passes.clear()
    client = model.submit([1, 2, 3], 4)
    while not client.ended:
        model.engine.step()
    assert script.computed == 3 + 3
    while model.engine.step():
        pass
    assert model.run([*expected.tokens, 9]).usage.cached_tokens == 800


def test_time_is_shared_evenly_and_an_idle_task_saves_none_up(monkeypatch):
    clock, spent, working = [0.0], {"slow": 0, "quick": 0}, {"slow"}
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def task(name, seconds):
        def step():
            if name in working:
                clock[0] += seconds
                spent[name] += seconds
            return name in working

        return step

    share, tasks = TimeShare(), {"slow": task("slow", 10), "quick": task("quick", 1)}
    for _ in range(50):
        share.step(tasks)
    spent["slow"] = 0
    working.add("quick")
    for _ in range(220):
        share.step(tasks)
    assert abs(spent["slow"] - spent["quick"]) <= 20
    working.clear()
    assert not share.step(tasks)
