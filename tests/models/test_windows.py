"""The windows and other corrections that mlx-lm lacks hold on every forward path, and in the prefix cache."""

import numpy as np
import pytest
from support.engines import BACKENDS, Driven, assert_same, backend, needs_kernels
from support.loaded import change_json, last_logits, loaded
from support.runners import logits_of, open_store, state_after, take_turn
from support.seeded import TOKENS, references, write_reference

from warmlm.errors import StartupError
from warmlm.inference.engines.decode.cost_model import CostModel
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.choose import choose_runner
from warmlm.inference.runners.graph import GraphRunner

PATHS = [pytest.param("plan", marks=needs_kernels), pytest.param("graph", marks=needs_kernels), "stock"]


def runner_on(path, folder, **settings):
    build = GraphRunner if path == "graph" else choose_runner
    runner = build(loaded(folder, **settings), backend("stock" if path == "stock" else BACKENDS[0]))
    runner.free_bytes = 2**30
    assert (runner.kind == "plan") == (path == "plan")
    return runner


def assert_reference(logits, name):
    assert logits[-1, :24].tolist() == pytest.approx(references()[name]["logits"], abs=0.05)  # the KV has 16 bits


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", ["gemma2", "starcoder2", "phi3", "qwen2", "mistral3"])
def test_a_window_holds_after_a_cache_hit_an_undone_draft_and_in_a_batch(tmp_path, family, path):
    name = f"{family}-window"
    runner = runner_on(path, write_reference(tmp_path, name))
    assert runner.layout.window == 8
    store = open_store(runner)
    take_turn(runner, store, TOKENS[:25])
    cached, logits = take_turn(runner, store, TOKENS)
    assert cached == 25
    assert_reference(logits, name)

    state, other = state_after(runner, TOKENS[:35]), state_after(runner, TOKENS[:3])
    mark = state.mark()
    logits_of(runner, Span(state, [TOKENS[35], 1, 2, 3], 4))
    state.rewind(36, mark)
    for token in TOKENS[36:]:
        logits, _ = logits_of(runner, Span(state, [token], 1), Span(other, [7], 1))
    assert_reference(logits, name)


@needs_kernels
@pytest.mark.parametrize("name", ["ernie4_5_moe", "falcon_h1", "gemma", "gemma3_text-softcap", "jamba", "mamba2"])
def test_a_corrected_family_has_a_plan(tmp_path, name):
    runner = runner_on("plan", write_reference(tmp_path, name))
    assert_reference(logits_of(runner, Span(runner.new_state(), TOKENS, 1))[0], name)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_draft_model_changes_nothing_past_the_window(tiny, monkeypatch, kernels):
    folder = tiny("gemma2", sliding_window=8)
    plain, drafted = Driven(folder, kernels), Driven(folder, kernels, draft=str(tiny("gemma2", sliding_window=5)))
    monkeypatch.setattr(CostModel, "draft_lengths", lambda _, offers, *__: [len(each) for each in offers])
    replies = [each.run("Seven jars stand on the third shelf.", 20) for each in (plain, drafted)]
    plain.close()
    drafted.close()
    assert replies[1].usage.drafted
    assert_same(*replies, exact=kernels != "stock")


@pytest.mark.parametrize("family", ["gemma2", "qwen2", "qwen2_moe", "smollm3"])
def test_an_older_config_without_layer_types_slides_in_the_same_layers(tmp_path, family):
    change_json(write_reference(tmp_path, f"{family}-window") / "config.json", layer_types=None)
    assert last_logits(loaded(tmp_path)) == pytest.approx(references()[f"{family}-window"]["logits"], abs=2e-3)


@pytest.mark.parametrize(
    ("name", "changes"), [("qwen2", {"layer_types": None, "max_window_layers": 0}), ("granite", {}), ("llama", {})]
)
def test_a_window_that_transformers_ignores_is_ignored(tmp_path, name, changes):
    change_json(write_reference(tmp_path, name) / "config.json", sliding_window=8, **changes)
    assert last_logits(loaded(tmp_path)) == pytest.approx(references()[name]["logits"], abs=2e-3)


def test_a_window_that_cannot_be_applied_limits_the_context(folder):
    change_json(folder / "config.json", model_type="telechat3", attention_bias=False, mlp_bias=False, sliding_window=64)
    with pytest.raises(StartupError, match=r"sliding_window of 64.*--max-seq-len 64"):
        loaded(folder)
    assert np.isfinite(last_logits(loaded(folder, max_seq_len=64))).all()


def test_each_set_of_long_rope_factors_has_its_own_stored_kv(tmp_path):
    folder = write_reference(tmp_path, "phi3-longrope")
    # These differ too little for the first tokens' KV to show it.
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0] * 7 + [1.0000001]}
    change_json(folder / "config.json", rope_parameters=factors)
    runners = [runner_on("stock", folder, max_seq_len=context) for context in (32, 33, None)]
    short, long, default = (each.arithmetic for each in runners)
    assert short != long == default
