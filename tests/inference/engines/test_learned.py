"""The drafter that learns: it changes no answer, gets better, keeps what it learns private, and knows when to rest."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.engines import BACKENDS, Driven, assert_same

from warmlm.cache import folder
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.engines.decode.speculative import choose
from warmlm.inference.engines.decode.speculative.draft import Draft
from warmlm.inference.engines.decode.speculative.learned.drafter import LearnedDrafter
from warmlm.inference.engines.decode.speculative.learned.table import EXAMPLE, ExampleTable
from warmlm.inference.request import Sampling
from warmlm.models.store.inventory import disk_usage
from warmlm.models.store.removal import remove

STORY = random.Random(0).sample(range(10, 250), 40)  # no token comes twice, so prompt lookup has nothing to go by


def set_row_cost(monkeypatch, row_cost):
    """Make a pass seem so slow that the drafter's own time counts for nothing."""
    monkeypatch.setattr(CostModel, "step_seconds", lambda _, rows: 1000 * (1 + row_cost * (rows - 1)))
    monkeypatch.setattr(CostModel, "observe_decode", lambda *_, **__: None)


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    monkeypatch.setattr(choose, "_LEAST_LEARNING_BYTES", 0)
    set_row_cost(monkeypatch, 0.02)


def accepted(driven, script, **options):
    script.tokens = STORY
    return driven.run([1, 2, 3], len(STORY), **options).usage.accepted


def stored(tiny, root, **options):
    driven = Driven(tiny(), draft="learned", cache_dir=root, **{"cache_disk": 10**8, **options})
    reading = driven.engine._drafter._drafters[-1]._knowledge._reading
    if reading:
        reading.result()
    return driven


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_it_changes_no_answer(tiny, monkeypatch, name, kernels):
    drafts = []
    propose = LearnedDrafter.propose
    monkeypatch.setattr(LearnedDrafter, "propose", lambda *args: drafts.append(propose(*args)) or drafts[-1])
    few = dict.fromkeys(range(4), 8.0)
    asks = [
        (STORY[: 5 + seed], 30, Sampling(temperature=seed % 3 / 2, seed=seed, logit_bias=few, frequency_penalty=0.02))
        for seed in range(4)
    ]
    plain, driven = Driven(tiny(name), kernels), Driven(tiny(name), kernels, draft="learned", parallel=2)
    replies = [driven.submit(*ask) for ask in asks]
    driven.finish(*replies)
    for reply, ask in zip(replies, asks, strict=True):
        assert_same(reply, plain.run(*ask), exact=kernels != "stock")
    assert driven.served.info.mode == "learned" and sum(reply.usage.accepted for reply in replies) > 10
    has_trees = any(not draft.is_chain for each in drafts for draft in each.values())
    assert has_trees == (kernels != "stock" and name != "lfm2")


@pytest.mark.parametrize("kernels", BACKENDS)
def test_what_one_conversation_said_is_drafted_in_the_next(tiny, script, kernels):
    driven = Driven(tiny(), kernels, draft="learned")
    assert accepted(driven, script) < 4
    assert accepted(driven, script) > 15


def test_only_requests_with_the_same_salt_share_what_is_learned(tiny, script):
    driven = Driven(tiny(), draft="learned")
    accepted(driven, script, cache_salt="a")
    assert accepted(driven, script, cache_salt="a") > 15
    assert accepted(driven, script, cache_salt="b") < 4
    assert accepted(driven, script) < 4


def test_it_outlives_a_restart_until_the_cache_is_cleared(tiny, script, tmp_path):
    driven = stored(tiny, tmp_path)
    accepted(driven, script)
    driven.close()

    driven = stored(tiny, tmp_path)
    assert accepted(driven, script) > 15
    driven.close()

    driven = stored(tiny, tmp_path)
    script.tokens = [5] * 8
    folder.clear(tmp_path)
    driven.run([1], 8)
    driven.close()  # which must not write back what it read at its start
    assert accepted(stored(tiny, tmp_path), script) < 4


def test_it_is_listed_and_removed_with_a_model_that_is_in_the_users_own_folder(tiny, script, tmp_path):
    driven = stored(tiny, tmp_path)
    accepted(driven, script)
    driven.close()
    (model,) = [model for model in disk_usage(tmp_path) if model.source == "cache"]
    assert list(tmp_path.glob("drafts/*/*"))
    remove(model.name, tmp_path)
    assert not list(tmp_path.glob("drafts/*/*"))


def test_nothing_is_written_without_a_disk_cache(tiny, script, tmp_path):
    driven = stored(tiny, tmp_path, cache_disk=0)
    accepted(driven, script)
    driven.close()
    assert not folder.model_folders(tmp_path)


def test_a_damaged_file_is_passed_over(tiny, script, tmp_path):
    driven = stored(tiny, tmp_path)
    accepted(driven, script)
    driven.close()
    for path in tmp_path.glob("drafts/*/*"):
        path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    assert accepted(stored(tiny, tmp_path), script) < 4


def test_it_rests_where_it_saves_no_time(tiny, script, monkeypatch):
    learned = []
    learn = LearnedDrafter.learn
    monkeypatch.setattr(LearnedDrafter, "learn", lambda *args: learned.append(learn(*args)))
    monkeypatch.setattr(CostModel, "step_seconds", lambda _, rows: 1e-9 * (1 + 0.1 * rows))
    Driven(tiny(), draft="learned").run([1], 100, Sampling(seed=0))
    assert 0 < len(learned) <= 14


def test_it_does_not_rest_before_it_has_had_examples_to_learn_from(tiny):
    driven = Driven(tiny(), draft="learned")
    drafter = driven.engine._drafter._drafters[-1]
    for _ in range(1000):  # steps in which it has saved nothing, and cost nothing
        drafter.end_step(1, 0.0)
    assert drafter.reads_logits


def test_it_does_not_even_learn_where_rows_are_dear(tiny, monkeypatch):
    set_row_cost(monkeypatch, 0.6)
    driven = Driven(tiny(), draft="learned")
    driven.run([1], 30, Sampling(seed=0))
    assert driven.engine._drafter._drafters[-1]._knowledge.table.added <= 2


def test_a_small_model_gets_lookup_alone(tiny, monkeypatch):
    monkeypatch.setattr(choose, "_LEAST_LEARNING_BYTES", 2**30)
    assert Driven(tiny(), draft="learned").served.info.mode == "lookup"


def test_it_is_counted_in_the_budget_and_left_out_where_memory_is_short(tiny, monkeypatch):
    assert Driven(tiny(), draft="learned").handle.memory.scratch > 2**14 * EXAMPLE.itemsize
    monkeypatch.setattr(choose, "_ROOM_SHARE", 1e-9)
    driven = Driven(tiny(), draft="learned")
    assert (driven.served.info.mode, driven.handle.memory.scratch) == ("lookup", 0)


def test_a_prediction_is_drafted_and_found_again_after_a_mistake(tiny, script):
    prediction = (*STORY[:20], 4, 5, *STORY[21:])
    assert accepted(Driven(tiny(), draft="lookup"), script, prediction=prediction) > 30


@settings(max_examples=50)
@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2)), min_size=1, max_size=12), max_size=6))
def test_the_table_holds_the_latest_examples_of_each_group_and_token(batches):
    table, model = ExampleTable(8), []
    for batch in batches:
        examples = np.zeros(len(batch), EXAMPLE)
        examples["group"], examples["context"][:, 0] = zip(*batch, strict=True)
        examples["tokens"][:, 0] = range(len(model), len(model) + len(batch))
        table.add(examples)
        model += batch
    held = list(enumerate(model))[-8:]
    assert table.latest(100)["tokens"][:, 0].tolist() == [number for number, _ in held]
    for key in {key for _, key in held}:
        assert sorted(table.of_token(*key)["tokens"][:, 0]) == [number for number, each in held if each == key]
    nearest, _ = table.nearest_recent(1, np.ones(EXAMPLE["before"].shape, np.float32), 8)
    assert sorted(nearest["tokens"][:, 0]) == [number for number, (group, _) in held if group == 1]


def test_a_tree_is_in_depth_first_order_and_a_grammar_prunes_each_branch():
    draft = Draft.tree([(5,), (3,), (5, 9), (3, 1), (5, 2), (5, 9, 4)])
    assert draft.paths == ((), (5,), (5, 9), (5, 9, 4), (5, 2), (3,), (3, 1)) and not draft.is_chain
    assert (draft.row_after(1, 2), draft.row_after(1, 3)) == (4, None)
    pruned = draft.pruned(lambda tokens: [] if tokens[0] == 3 else tokens[:2])
    assert pruned.paths == ((), (5,), (5, 9), (5, 2))
