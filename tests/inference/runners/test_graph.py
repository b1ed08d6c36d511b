"""The graph runner against mlx-lm's own forward pass, alone and in each kind of batch."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama
from mlx_lm.models.cache import KVCache, make_prompt_cache
from support.runners import logits_of, state_after, stock_runner, tokens_of
from support.tiny import CONFIGS, RARER_CONFIGS

from warmlm.inference.runners import graph, grouping
from warmlm.inference.runners.base import Span

NAMES = [name for name in CONFIGS | RARER_CONFIGS if name not in ("qwen3", "qwen3_next", "qwen3_moe")]


def expected_logits(runner, tokens):
    with runner.building():
        return np.array(runner.model(mx.array([tokens]), cache=make_prompt_cache(runner.model))[0])


def assert_close(logits, expected):
    assert np.abs(logits - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.fixture
def watch(monkeypatch):
    """Gives a function that counts a runner's calls of its model, and the launches of attention in them."""

    def start(runner):
        counts = {"passes": 0, "attention": 0}
        model, attention = type(runner.model).__call__, mx.fast.scaled_dot_product_attention

        def counted_model(*args, **options):
            counts["passes"] += 1
            return model(*args, **options)

        def counted_attention(queries, keys, *args, **options):
            counts["attention"] += isinstance(keys, mx.array)
            return attention(queries, keys, *args, **options)

        monkeypatch.setattr(type(runner.model), "__call__", counted_model)
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counted_attention)
        return counts

    return start


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_mlx_lms_while_sequences_join_draft_and_leave(name):
    runner = stock_runner(name)
    texts = [tokens_of(22, seed) for seed in range(3)]
    expected = [expected_logits(runner, tokens) for tokens in texts]
    states = [state_after(runner, tokens[:start]) for tokens, start in zip(texts, (3, 10, 7), strict=True)]
    steps = [
        {0: 1, 1: 1},
        {0: 1, 1: 1},
        {1: 1, 0: 1, 2: 1},
        {0: 3, 1: 1, 2: 2},
        {0: 2, 1: 2, 2: 2},
        {0: 1, 2: 1},
        {1: 2},
    ]
    for number, counts in enumerate(steps):
        runner.free_bytes = 0 if number == 5 else 2**30
        starts = {index: states[index].length for index in counts}
        marks = {index: states[index].mark() for index in counts}
        spans = [Span(states[index], texts[index][starts[index] :][:count], count) for index, count in counts.items()]
        for index, logits in zip(counts, logits_of(runner, *spans), strict=True):
            assert_close(logits, expected[index][starts[index] :][: counts[index]])
            if counts[index] == 3:
                states[index].rewind(starts[index] + 1, marks[index])


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "lfm2", "glm4_moe_lite", "gemma3n", "gpt_oss"])
def test_a_batch_of_eight_is_one_pass_with_the_attention_launches_of_one_sequence(watch, name):
    runner = stock_runner(name)
    states = [state_after(runner, tokens_of(2 + index)) for index in range(9)]
    counts = watch(runner)
    logits_of(runner, Span(states.pop(), [1], 1))
    alone = dict(counts)
    logits_of(runner, *(Span(state, [1], 1) for state in states))
    assert alone["attention"] > 0
    assert counts == {"passes": 2, "attention": 2 * alone["attention"]}


@pytest.mark.parametrize(("name", "passes"), [("llama", 1), ("qwen3_5", 1), ("glm4_moe_lite", 2)])
def test_padding_never_takes_more_than_the_free_memory(watch, name, passes):
    runner = stock_runner(name)
    states = [state_after(runner, tokens_of(length)) for length in (3, 4, 40)]
    runner.free_bytes = 10 * runner.layout.row_bytes
    counts = watch(runner)
    logits_of(runner, *(Span(state, [1], 1) for state in states))
    assert counts["passes"] == passes
    assert not any(layer.is_stacked for layer in states[-1].layers)


def test_sequences_of_very_different_lengths_are_not_padded(monkeypatch):
    monkeypatch.setattr(grouping, "_PADDING_TOKENS", 10)
    runner = stock_runner("llama")
    states = [state_after(runner, tokens_of(length)) for length in (3, 40)]
    logits_of(runner, *(Span(state, [1], 1) for state in states))
    assert not any(state.is_stacked for state in states)


@pytest.mark.parametrize("batched", [False, True])
def test_a_sliding_window_is_bounded_and_right_after_it_slides(batched):
    runner, tokens = stock_runner("gemma3_text"), tokens_of(600)
    state, other = runner.new_state(), state_after(runner, tokens[:5])
    for start in range(0, len(tokens), 20):
        beside = [Span(other, tokens[:20], 20)] * batched
        logits = logits_of(runner, Span(state, tokens[start : start + 20], 20), *beside)[0]
    assert_close(logits[-1], expected_logits(runner, tokens)[-1])
    assert state.layers[0].keys.shape[2] < 300


def test_reserved_tokens_can_be_undone_after_a_window_has_moved_to_another_buffer():
    runner, tokens = stock_runner("gemma3_text"), tokens_of(24)
    state, other = state_after(runner, tokens[:20]), state_after(runner, tokens[:20])
    mark = state.mark()
    state.reserve(3)
    for beside in ([], [Span(other, [1], 1)], []):
        logits_of(runner, Span(state, [9], 1), *beside)
    state.rewind(20, mark)
    assert_close(logits_of(runner, Span(state, tokens[20:], 4))[0], expected_logits(runner, tokens)[20:])


@pytest.mark.parametrize(("head_dim", "passes"), [(64, 1), (256, 3)])
def test_a_prefill_is_split_only_where_metal_would_store_too_many_scores(watch, monkeypatch, head_dim, passes):
    monkeypatch.setattr(graph, "_FEWEST_PREFILL_ROWS", 1)
    monkeypatch.setattr(graph, "_SCORES", 4 * 30 * 10)
    runner, tokens = stock_runner("llama", head_dim=head_dim), tokens_of(31)
    expected, counts = expected_logits(runner, tokens), watch(runner)
    assert_close(logits_of(runner, Span(runner.new_state(), tokens, 1))[0], expected[-1:])
    assert counts["passes"] == passes + 1


@pytest.mark.parametrize("counts", [[1], [1, 1], [3, 1]], ids=["alone", "stacked", "ragged in a stack"])
def test_a_step_writes_its_kv_in_place(counts):
    runner = stock_runner("llama", head_dim=256, num_attention_heads=2)
    states = [state_after(runner, [1, 2]) for _ in counts]
    logits_of(runner, *(Span(state, [3], 1) for state in states))
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    logits_of(runner, *(Span(state, [3] * count, count) for state, count in zip(states, counts, strict=True)))
    assert mx.get_peak_memory() - before < states[0].layers[0].keys.nbytes / 2


def test_llama_4s_chunked_layers_are_counted_as_windows():
    runner = stock_runner("llama4")
    assert [shape.window for shape in runner.layout.shapes] == [8, 8, 8, None]
    state = state_after(runner, tokens_of(300))
    assert 0 < state.nbytes <= runner.footprint(state).of(300)


def test_an_unknown_cache_class_is_measured(monkeypatch):
    class Novel(KVCache):
        state = ()  # it does not say what it holds

    monkeypatch.setattr(llama.Model, "make_cache", lambda model: [Novel() for _ in model.layers])
    runner = stock_runner("llama")
    footprint = runner.footprint(runner.new_state())
    assert (runner.layout.known, footprint.per_token) == (False, 2 * 2 * 2 * 32 * 4)
    assert 0 < state_after(runner, tokens_of(300)).nbytes <= footprint.of(300)
