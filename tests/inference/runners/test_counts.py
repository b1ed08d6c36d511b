"""The code path that a GPU takes, held to mlx-lm's own counts, and what lets its users compare the two."""

import pytest
from support.counts import MODELS, count_mlx_lm, count_warmlm

from warmlm.cli import benchmark as bench
from warmlm.settings import Settings


@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("kind", MODELS)
def test_a_token_costs_no_more_ops_syncs_or_copies_than_in_mlx_lm(tiny, kind, streams):
    family, config = MODELS[kind]
    ours, theirs = (count(tiny(family, **config), streams, 2, 2) for count in (count_warmlm, count_mlx_lm))
    assert 10 < ours.ops <= theirs.ops
    assert 0 < ours.syncs <= theirs.syncs
    assert 0 < ours.copied <= theirs.copied


@pytest.mark.parametrize(("shift", "verdict"), [(0, "all 8 agree."), (1, "NOT A TIE: please report this.")])
def test_bench_compares_speeds_and_greedy_tokens_with_mlx_lms(tiny, monkeypatch, shift, verdict):
    tokens = bench._tokens
    monkeypatch.setattr(bench, "_tokens", lambda events: [token + shift for token in tokens(events)])
    monkeypatch.setattr(bench, "_QUESTIONS", ("a", "bc", "d", "efg"))
    lines = list(bench.compare(Settings(model=str(tiny()), device="cpu")))
    assert [line.count("|") for line in lines[2:7]] == [4] * 5
    assert float(lines[4].split("|")[2]) > 0
    assert [line.endswith(verdict) for line in lines[-2:]] == [True, True]
