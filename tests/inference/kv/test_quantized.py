"""--kv-bits, on the plan and on the graph path."""

import numpy as np
import pytest
from support.engines import BACKENDS, Driven, assert_same, backend, needs_kernels
from support.families import build_family
from support.runners import logits_of, tokens_of

from warmlm.errors import StartupError
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.choose import choose_runner

TOKENS = [token % 64 for token in tokens_of(40)]
FAMILIES = {
    "llama": {"head_dim": 64},
    "gemma3_text": {"head_dim": 32},
    "gpt_oss": {"head_dim": 32},
    "qwen3_5": {"head_dim": 128},
    "glm4_moe_lite": {"kv_lora_rank": 128, "qk_rope_head_dim": 32},
}


def runner_for(name, kernels, bits):
    runner = choose_runner(build_family(name, **FAMILIES[name]), backend(kernels), kv_bits=bits)
    runner.free_bytes = 2**30
    return runner


def in_a_batch(runner, sizes):
    """Return the logits of all the tokens, computed in chunks of these sizes beside another sequence."""
    state = runner.new_state()
    other = runner.new_state()
    parts = []
    for size in sizes:
        chunk = TOKENS[state.length : state.length + size]
        parts.append(logits_of(runner, Span(other, [4], 1), Span(state, chunk, size))[1])
    return np.concatenate(parts)


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_stay_close_in_prefill_and_in_a_decoding_batch(name, kernels):
    sizes = [30, 1, 1, 4, 1, 3]
    exact = in_a_batch(runner_for(name, kernels, None), sizes)
    errors = {}
    for bits in (8, 4):
        difference = in_a_batch(runner_for(name, kernels, bits), sizes) - exact
        # A router's choice may flip in a few rows, which the median leaves out.
        by_row = np.linalg.norm(difference, axis=1) / np.linalg.norm(exact, axis=1)
        errors[bits] = max(np.median(by_row[:30]), np.median(by_row[30:]))
    assert 0 < errors[8] < 0.03 and errors[8] < errors[4] < 0.4  # random weights magnify errors


@needs_kernels
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_plan_gives_the_same_bits_in_any_chunks(name, bits):
    runner = runner_for(name, BACKENDS[0], bits)
    assert runner.kind == "plan"
    assert np.array_equal(in_a_batch(runner, [40]), in_a_batch(runner, [1, 17, 1, 2, 19]))


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize(("bits", "saving"), [(8, 1.8), (4, 3.1)])
def test_a_token_takes_less_memory(tiny, kernels, bits, saving):
    folder = tiny(head_dim=64, dtype="bfloat16")
    runners = [Driven(folder, kernels, kv_bits=each).engine.runner for each in (None, bits)]
    plain, quantized = (runner.footprint(runner.new_state()).per_token for runner in runners)
    assert plain / quantized > saving


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize(("name", "bits"), [("llama", 4), ("gemma3_text", 8), ("qwen3_5", 4)])
def test_a_restart_is_warm_and_drafts_change_nothing(tiny, tmp_path, kernels, name, bits):
    folder = tiny(name, head_dim=32)
    prompt = TOKENS[:10] * 4

    def reply_of(tokens, **settings):
        driven = Driven(folder, kernels, cache_dir=tmp_path, **{"kv_bits": bits, "cache_disk": 10**8, **settings})
        reply = driven.run(tokens)
        driven.close()
        return reply

    longer = [*prompt, *reply_of(prompt).tokens, *prompt[:3]]
    warm = reply_of(longer, draft="lookup")
    assert warm.usage.cached_tokens >= len(prompt)
    cold = reply_of(longer, cache_disk=0)
    if kernels == "stock":  # its sums depend on the shapes, and that may tip a rounding
        assert warm.logprobs[0].value == pytest.approx(cold.logprobs[0].value, abs=0.02)
    else:
        assert_same(warm, cold, exact=True)
    assert reply_of(longer, kv_bits=None).usage.cached_tokens == 0


def test_heads_that_have_no_whole_groups_are_refused(tiny):
    with pytest.raises(StartupError, match=r"--kv-bits.*multiple of 32"):
        Driven(tiny(), kv_bits=8)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_memory_holds_a_running_sequence_once_and_the_disk_has_its_progress(tiny, tmp_path, kernels):
    driven = Driven(tiny(), kernels, cache_dir=tmp_path, cache_disk=10**8)
    prompt = tokens_of(600)
    reply = driven.submit(prompt, 20)
    while len(reply.tokens) < 10:
        driven.engine.step()
    assert driven.cache.memory.nbytes == 0 and driven.cache.resumable(prompt) >= 256
    driven.finish(reply)
    assert driven.cache.memory.match(prompt).length == 600
    driven.close()
