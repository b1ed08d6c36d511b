"""A plan gives mlx-lm's logits, and the same bits however the tokens are cut up, batched, undone or restored."""

import random
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from support.engines import TIERS, backend, needs_kernels
from support.families import VOCAB, build_family, plan_logits, reference_logits, relative_error

from warmlm.inference.engines.decode.speculative.draft import Draft
from warmlm.inference.kv.layer import StoredArray
from warmlm.inference.runners.base import Span
from warmlm.inference.runners.graph import GraphRunner
from warmlm.inference.runners.plan import PlanRunner
from warmlm.kernels.backend import native
from warmlm.kernels.plan.nodes import PlanRefused

pytestmark = needs_kernels

RECURRENT = ["qwen3_5", "lfm2", "granitemoehybrid", "mamba"]
STATEFUL = [*RECURRENT, "glm4_moe_lite", "gemma4_text", "gpt_oss"]
FAMILIES = [*STATEFUL, "granitemoe", "qwen3_moe", "gemma2", "phi", "gpt2", "cohere", "phimoe"]
TOLERANCE = 5e-4  # now and then, a key rounds to the next f16
TOKENS = np.random.default_rng(0).integers(VOCAB, size=14).tolist()


def plan_for(model, tier=None):
    return PlanRunner(GraphRunner(model, backend(tier or TIERS[0])))


@cache
def runner_for(name):
    return plan_for(build_family(name))


def advance(runner, state, tokens):
    return runner.run([Span(state, tokens, len(tokens))])[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_plan_gives_mlx_lms_logits(name):
    expected = reference_logits(build_family(name), TOKENS)
    assert relative_error(plan_logits(runner_for(name), TOKENS), expected) < TOLERANCE


@pytest.mark.parametrize("tier", TIERS[1:])
@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid", "glm4_moe_lite"])
def test_every_tier_computes_the_same_model(name, tier):
    logits = plan_logits(plan_for(build_family(name), tier), TOKENS)
    assert relative_error(logits, plan_logits(runner_for(name), TOKENS)) < TOLERANCE


@pytest.mark.parametrize("name", STATEFUL)
def test_chunks_batches_and_threads_change_no_bit(name):
    runner = runner_for(name)
    native().set_threads(1)
    whole = plan_logits(runner, TOKENS)
    native().set_threads(3)
    state = runner.new_state()
    other = runner.new_state()
    for start, end, wanted in [(0, 3, 0), (3, 4, 1), (4, 13, 2), (13, 14, 1)]:
        _, logits = runner.run([Span(other, TOKENS[:5], 1), Span(state, TOKENS[start:end], wanted)])
        assert np.array_equal(logits, whole[end - wanted : end])


@pytest.mark.parametrize(
    ("name", "config", "kv_bits"),
    [
        *((name, {}, None) for name in ("glm4_moe_lite", "gemma4_text", "gpt_oss", "gpt2")),
        ("glm4_moe_lite", {"kv_lora_rank": 128}, None),  # heads this large may attend in bf16, by blocks of 128 keys
        *(("qwen3", {"head_dim": size}, bits) for size in (64, 128) for bits in (None, 8, 4)),
    ],
)
@pytest.mark.parametrize("length", [2, 14, 127, 129, 140])
def test_each_branch_of_a_tree_gets_the_bits_of_a_chain(name, config, kv_bits, length):
    model = build_family(name, n_positions=256, n_ctx=256, **config)
    runner = PlanRunner(GraphRunner(model, backend(TIERS[0]), kv_bits=kv_bits))
    dice = random.Random(length)
    tokens = dice.choices(range(VOCAB), k=length)
    paths = [()]
    for token in range(9):
        paths.append((*dice.choice(paths), token))
    draft = Draft.tree(paths[1:])
    state, other = runner.new_state(), runner.new_state()
    advance(runner, state, tokens[:-1])
    mark = state.mark()
    tree = Span(state, [tokens[-1], *draft.tokens], len(paths), depths=[len(path) for path in draft.paths])
    _, logits = runner.run([Span(other, TOKENS[:5], 1), tree])
    for path, row in draft.rows.items():
        assert np.array_equal(logits[row], plan_logits(runner, [*tokens, *path])[-1])

    kept = draft.paths[-1]
    runner.keep_branch(state, mark.length, [draft.rows[kept[:depth]] for depth in range(len(kept) + 1)])
    state.rewind(length + len(kept), mark)
    assert np.array_equal(advance(runner, state, [7])[0], plan_logits(runner, [*tokens, *kept, 7])[-1])


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("accepted", [0, 2, 4])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_rejected_draft_leaves_no_trace(name, accepted, passes):
    runner = runner_for(name)
    state = runner.new_state()
    advance(runner, state, TOKENS[:7])
    mark = state.mark()
    state.reserve(4)
    draft = TOKENS[7 : 7 + accepted] + [1] * (4 - accepted)
    for part in np.array_split(draft, passes):
        advance(runner, state, part.tolist())
    state.rewind(7 + accepted, mark)
    assert state.length == 7 + accepted
    state.mark()
    logits = [advance(runner, state, part) for part in (TOKENS[state.length : -1], TOKENS[-1:])]
    assert np.array_equal(np.concatenate(logits), plan_logits(runner, TOKENS)[7 + accepted :])


@pytest.mark.parametrize(
    ("name", "wide"),
    [("qwen3", {"head_dim": 128}), ("qwen3_5", {"head_dim": 136}), ("glm4_moe_lite", {"kv_lora_rank": 128})],
)
def test_wide_heads_round_alike_in_prefill_and_decode(name, wide):
    """These run in bf16 where the CPU has that. The tokens fill more than one of its blocks of keys."""
    tokens = TOKENS * 10
    model = build_family(name, first_k_dense_replace=2, num_experts=0, **wide)
    expected = reference_logits(model, tokens[:20])
    runner = plan_for(model)
    whole = plan_logits(runner, tokens)
    assert relative_error(whole[:20], expected) < 2e-2
    state = runner.new_state()
    parts = [advance(runner, state, part.tolist()) for part in np.split(np.array(tokens), [1, 63, 127, 128, 129])]
    assert np.array_equal(np.concatenate(parts), whole)


def test_a_state_is_exported_with_the_accepted_part_of_its_draft():
    runner = runner_for("mamba")
    state = runner.new_state()
    mark = state.mark()
    advance(runner, state, [*TOKENS[:3], 1, 1])
    state.rewind(3, mark)
    restored = runner.new_state()
    for layer, source in zip(restored.recurrent, state.recurrent, strict=True):
        layer.import_state([StoredArray("float32", each.shape, each.view(np.uint8)) for each in source.export_state()])
    restored.move_to(3)
    for each in (state, restored):
        assert np.array_equal(advance(runner, each, TOKENS[3:]), plan_logits(runner, TOKENS)[3:])


def test_a_recurrent_state_refuses_to_go_back_past_its_mark():
    runner = runner_for("lfm2")
    state = runner.new_state()
    advance(runner, state, TOKENS[:3])
    mark = state.mark()
    advance(runner, state, TOKENS[3:5])
    with pytest.raises(ValueError, match="before its mark"):
        state.rewind(2, mark)


def test_stored_kv_is_filed_under_the_arithmetics_version_and_the_forward_path(monkeypatch):
    graph = GraphRunner(build_family("llama"), backend(TIERS[0]))
    assert graph.arithmetic != runner_for("llama").arithmetic == runner_for("mamba").arithmetic
    monkeypatch.setattr("warmlm.inference.runners.graph.ARITHMETIC_VERSION", -1)
    assert plan_for(build_family("llama")).arithmetic != PlanRunner(graph).arithmetic


class Wrapped(nn.Module):
    """Llama, with `change` applied to its embeddings."""

    def __init__(self, change):
        super().__init__()
        self.inner = build_family("llama")
        self.layers = self.inner.layers
        self.change = change

    def __call__(self, tokens, cache):
        embeddings = self.change(self.inner.model.embed_tokens(tokens), cache[0])
        return self.inner(tokens, cache=cache, input_embeddings=embeddings)


def by_head(x):
    return x.reshape(*x.shape[:2], 4, 16)


def sort_columns(x, _):
    return mx.sort(by_head(x), axis=-2).flatten(-2)


def overwrite(x, _):
    x[..., 3:9] = x[..., 20:26] * 2
    return x


OPERATIONS = {
    "reversal": lambda x, _: x[..., ::-1],
    "interleaving": lambda x, _: mx.stack([-x[..., 1::2], x[..., ::2]], axis=-1).flatten(-2),
    "transpose": lambda x, _: by_head(x).swapaxes(-1, -2).flatten(-2) * x,
    "padding": lambda x, _: mx.pad(x[..., :50], [(0, 0), (0, 0), (4, 10)], constant_values=0.5),
    "fixed indices": lambda x, _: mx.take(x, mx.arange(64) * 5 % 64, axis=-1),
    "assignment": overwrite,
    "sort": sort_columns,
    "reductions": lambda x, _: (by_head(x) - by_head(x).max(-1, True) + by_head(x).mean(-2, True)).flatten(-2),
    "functions": lambda x, _: mx.where(x > 0, mx.log1p(abs(x)) * mx.erf(x), mx.expm1(x) + mx.cos(x) ** 2),
    "constant matrix": lambda x, _: x @ mx.sin(mx.arange(4096.0)).reshape(64, 64),
    "several rows": lambda x, _: (by_head(x) @ mx.sin(mx.arange(256.0)).reshape(16, 16)).flatten(-2),
    "position": lambda x, cache: x * mx.sin(mx.arange(x.shape[1])[:, None] + mx.array(cache.offset) + 1.0),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_plan_computes_what_mlx_does(name):
    expected = reference_logits(Wrapped(OPERATIONS[name]), TOKENS)
    assert relative_error(plan_logits(plan_for(Wrapped(OPERATIONS[name])), TOKENS), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x, _: mx.cumsum(x, axis=-1), "lack its operation CumSum"),
        (lambda x, _: x.astype(mx.float16).astype(mx.float32), "rounds activations"),
        (lambda x, cache: x * (2 if cache.offset > 100 else 1), "only known when the plan runs"),
    ],
)
def test_a_model_without_a_plan_is_told_why(change, reason):
    with pytest.raises(PlanRefused, match=reason):
        plan_for(Wrapped(change))


def test_a_model_whose_empty_state_is_not_zeros_gets_no_plan():
    with pytest.raises(PlanRefused, match="first token"):
        plan_for(build_family("recurrent_gemma"))
