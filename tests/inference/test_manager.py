"""Several models on one thread and within one memory budget. The tests turn the loop themselves."""

import gc
import itertools
import math
import weakref
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest
from support.engines import Driven, assert_same

from warmlm import machine
from warmlm.errors import RequestError, StartupError
from warmlm.inference.engines.decode.parts import warm_up
from warmlm.inference.events import Failure
from warmlm.inference.handle import Status
from warmlm.inference.manager import ModelManager
from warmlm.inference.request import GenerateRequest, Sampling
from warmlm.inference.time_share import TimeShare

PROMPT = list(range(40, 80))


def run_at_once(work):
    result = Future()
    result.set_result(work())
    return result


class Machine:
    """A manager whose budget has nothing in it but the models, with `room` bytes for all of them."""

    def __init__(self, monkeypatch, tiny):
        self.manager = ModelManager()
        self.tiny = tiny
        self.room = 2**30
        monkeypatch.setattr(machine, "own_bytes", lambda: 1)
        monkeypatch.setattr("warmlm.inference.manager.usable_memory", lambda limit: self.room)
        monkeypatch.setattr("warmlm.inference.manager.release_memory", lambda: None)  # collecting is slow
        # Every step counts the same, so that the turns don't depend on what else the machine does.
        monkeypatch.setattr(
            "warmlm.inference.time_share.time", SimpleNamespace(perf_counter=itertools.count().__next__)
        )
        for module in ("manager", "loaders.base"):
            monkeypatch.setattr(f"warmlm.inference.{module}.run_in_thread", run_at_once)
        probe = Driven(tiny(), max_seq_len=1000)
        self.weights = probe.handle.memory.weights
        runner = probe.engine.runner
        self.kv = runner.footprint(warm_up(runner)[0]).of

    def add(self, seed, evictable=True, **settings):
        return Driven(self.tiny(seed=seed), manager=self.manager, evictable=evictable, max_seq_len=1000, **settings)

    def finish(self, *replies):
        for _ in range(100_000):
            if all(reply.ended for reply in replies):
                return replies[0]
            self.manager.turn()
            accounts = self.manager.budget.models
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
    assert (first.loaded, second.loaded, short.tokens != long.tokens[:5]) == (True, True, True)


def test_the_least_recently_used_leaves_and_comes_back_warm_from_disk(box, tmp_path):
    box.room = 2 * box.weights + box.kv(330)
    assert box.room < 3 * box.weights
    disk = {"cache_dir": tmp_path, "cache_disk": 10**8}
    first, second = box.add(1, **disk), box.add(2, **disk)
    cold = box.finish(second.submit(PROMPT))
    box.finish(first.submit(PROMPT))
    box.add(3, **disk)
    assert (first.loaded, second.loaded) == (True, False)
    warm = box.finish(second.submit(PROMPT))
    assert_same(warm, cold, exact=True)
    assert warm.usage.cached_tokens == len(PROMPT) - 1


def test_a_busy_model_is_not_unloaded_and_cannot_keep_another_waiting_for_ever(box):
    box.room = box.weights + box.kv(330)
    assert box.room < 2 * box.weights
    first, second = box.add(1), box.add(2)
    box.finish(first.submit(PROMPT, 1))
    replies = {"running": first.submit(PROMPT, 30), "other model": second.submit(PROMPT, 30)}
    ended_before_later = []

    def note(event):
        replies["running"].events.append(event)
        if len(replies["running"].events) == 5:  # the other model is waiting for memory by now
            later = replies["later"] = first.submit(PROMPT, 30)
            later.lease.model.add_done_callback(
                lambda _: ended_before_later.extend(name for name, reply in replies.items() if reply.ended)
            )

    replies["running"].job.sink = note
    box.finish(replies["running"])
    box.finish(*replies.values())
    assert ended_before_later == ["running", "other model"]
    assert [reply.usage.completion_tokens for reply in replies.values()] == [30, 30, 30]


def test_a_client_that_gives_up_on_a_swap_holds_nobody_up(box):
    box.room = box.weights + box.kv(1000)
    assert box.room < 2 * box.weights
    second, first = box.add(2), box.add(1)
    stream, abandoned = first.submit(PROMPT, 600), second.handle.lease()
    later = []

    def note(event):
        stream.events.append(event)
        if stream.job.generated >= 100 and not later:
            later.append(first.submit([1], 1))
            assert not later[0].lease.model.done()
            second.handle.release(abandoned)

    stream.job.sink = note
    box.manager.turn()
    box.finish(*later)
    assert (stream.ended, first.loaded, second.handle.status) == (False, True, Status.LISTED)


def test_an_unloaded_model_keeps_no_tokenizer_and_its_old_prompts_are_refused(box):
    model = box.add(1)
    old = model.served
    vocabulary = weakref.ref(old.prompter.vocabulary)
    box.finish(model.submit(PROMPT))
    model.handle.set_keep_alive(0)
    box.manager.turn()
    box.finish(model.submit(PROMPT))
    with pytest.raises(RequestError, match="not running"):
        old.submit(GenerateRequest((old.prompter.text("a"),), Sampling()), print)
    del old
    gc.collect()
    assert vocabulary() is None


def test_a_fault_in_one_replys_parser_or_in_idle_work_ends_nothing_else(box, monkeypatch):
    first, second = box.add(1), box.add(2)
    broken, beside = first.submit(PROMPT, 50), first.submit([5, 6], 50)
    box.manager.turn()
    (sequence,) = [each for each in first.engine.scheduler.sequences if each.job is broken.job]
    sequence.detector = mock.Mock(finish=None, feed=mock.Mock(side_effect=KeyError))
    box.finish(broken, beside)
    assert (broken.events[-1].error.status, beside.usage.completion_tokens) == (500, 50)

    monkeypatch.setattr(first.engine, "do_chores", mock.Mock(side_effect=KeyError))
    box.manager.turn()
    assert (first.loaded, second.loaded) == (False, True)
    assert_same(box.finish(first.submit([5, 6], 50)), beside, exact=True)


def test_a_stream_goes_on_while_another_model_loads(box):
    stream = box.add(1).submit(PROMPT, 900)
    box.manager.turn()
    before = stream.job.generated
    second = box.add(2)
    assert second.loaded and stream.job.generated > before + 10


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
    assert first.loaded


def test_keep_alive_unloads_once_and_is_then_forgotten(box):
    model = box.add(1)
    assert box.manager.turn() is None and model.handle.expires_in == math.inf
    reply = model.submit(PROMPT)
    model.handle.set_keep_alive(0)
    box.finish(reply)
    box.manager.turn()
    assert (reply.usage.completion_tokens, model.loaded, box.manager.budget.models) == (8, False, [])
    box.finish(model.submit(PROMPT))
    assert box.manager.turn() is None and model.loaded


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
