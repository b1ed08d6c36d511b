"""Whichever runner a model gets, it gives mlx-lm's logits. On our kernels they have the same bits in any batch."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model
from support.engines import BACKENDS, Driven, backend, needs_kernels
from support.runners import logits_of, tokens_of
from support.tiny import CONFIGS, build

from warmlm.inference.runners.base import Span
from warmlm.inference.runners.choose import choose_runner
from warmlm.inference.runners.graph import GraphRunner
from warmlm.kernels import hooks
from warmlm.kernels.backend import native

TOKENS = tokens_of(40)


def assert_same_bits(runner):
    (whole,) = logits_of(runner, Span(runner.new_state(), TOKENS, 40))
    for threads, size in ((1, 1), (3, 7)):
        native().set_threads(threads)
        state, other = runner.new_state(), runner.new_state()
        chunks = [TOKENS[start : start + size] for start in range(0, 40, size)]
        parts = [logits_of(runner, Span(other, [4, 5], 1), Span(state, chunk, len(chunk)))[1] for chunk in chunks]
        assert np.concatenate(parts).tobytes() == whole.tobytes()


@needs_kernels
@pytest.mark.parametrize("name", CONFIGS)
def test_our_kernels_give_mlx_lms_logits_by_a_plan(name):
    with hooks.uncompiled():
        expected = np.array(build(name)(mx.array([TOKENS]))[0])
    runner = choose_runner(build(name), backend(BACKENDS[0]))
    state, other = runner.new_state(), runner.new_state()
    (first,) = logits_of(runner, Span(state, TOKENS[:30], 5))
    _, rest = logits_of(runner, Span(other, [1, 2], 2), Span(state, TOKENS[30:], 10))
    assert np.abs(np.concatenate([first, rest]) - expected[25:]).max() < 3e-3 * np.abs(expected).max()  # f16 KV
    assert runner.kind == "plan"


@needs_kernels
@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss", "qwen3_5", "lfm2", "mamba"])
def test_logits_have_the_same_bits_in_any_chunks_batch_and_threads(tiny, name, bits):
    assert_same_bits(Driven(tiny(name), quantize=bits).engine.runner)


@needs_kernels
@pytest.mark.parametrize("name", ["gpt_oss", "lfm2"])
def test_a_graph_on_our_kernels_has_the_same_bits_too(name):
    assert_same_bits(GraphRunner(build(name), backend(BACKENDS[0])))


@needs_kernels
def test_a_plans_sliding_window_is_bounded_and_right_after_it_slides():
    tokens = TOKENS * 18
    with hooks.uncompiled():
        expected = np.array(build("gemma3_text")(mx.array([tokens]))[0, -1])
    runner = choose_runner(build("gemma3_text"), backend(BACKENDS[0]))
    state = runner.new_state()
    for start in range(0, len(tokens), 20):
        (logits,) = logits_of(runner, Span(state, tokens[start : start + 20], 1))
    assert np.abs(logits[0] - expected).max() < 3e-3 * np.abs(expected).max()
    assert state.layers[0].keys.shape[2] < 300


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
def test_stock_bf16_gives_mlx_lms_tokens_and_caches_them(tiny, name):
    folder = tiny(name, dtype="bfloat16")
    with hooks.uncompiled():
        expected = [token for token, _ in generate_step(mx.array(TOKENS[:6]), load_model(folder)[0], max_tokens=6)]
    driven = Driven(folder, "stock")
    cold, warm = driven.run(TOKENS[:6], 6), driven.run(TOKENS[:6], 6)
    assert (cold.tokens, warm.tokens, warm.usage.cached_tokens) == (expected, expected, 5)
    assert (driven.engine.runner.kind, driven.engine.runner.layout.shapes[0].dtype) == ("graph", mx.bfloat16)
