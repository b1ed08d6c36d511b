import mlx.core as mx
import numpy as np
import pytest

from warmlm.inference.request import Sampling
from warmlm.inference.sampling.sampler import Sampler, Scores

CHANCES = {3: 0.5, 300: 0.25, 301: 0.15, 699: 0.1}
BOTH = pytest.mark.parametrize("xp", [np, mx], ids=["host", "device"])


def logits(xp):
    values = np.full(700, -np.inf, np.float32)
    values[list(CHANCES)] = np.log(list(CHANCES.values())) + 3
    return xp.array(values)


def draws(xp, count, choice=0, prompt=(0,), **sampling):
    sampler, tokens = Sampler(xp, Sampling(**{"seed": 1, **sampling}), choice, list(prompt), 700), []
    for _ in range(count):
        tokens.append(sampler.draw(logits(xp), []).item())
        sampler.accept(tokens[-1])
    return tokens


@BOTH
@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, [50, 25, 15, 10]),
        ({"temperature": 0.5}, [2500, 625, 225, 100]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"top_k": 2}, [50, 25, 0, 0]),
        ({"top_k": 10**9}, [50, 25, 15, 10]),
        ({"top_p": 0.8}, [50, 25, 15, 0]),
        ({"top_p": 0.8, "temperature": 0.5}, [4, 1, 0, 0]),
        ({"top_p": 0.8, "top_k": 3}, [50, 25, 0, 0]),
        ({"top_p": 0.0}, [1, 0, 0, 0]),
        ({"min_p": 0.25}, [50, 25, 15, 0]),
        ({"logit_bias": {3: -100, 699: np.log(4)}}, [0, 25, 15, 40]),
    ],
)
def test_tokens_come_at_the_right_rates(xp, sampling, weights):
    tokens = draws(xp, 1500, **sampling)
    assert set(tokens) == {token for token, weight in zip(CHANCES, weights, strict=True) if weight}
    assert [tokens.count(token) / 1500 for token in CHANCES] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.04
    )


@BOTH
def test_penalties(xp):
    assert draws(xp, 5, temperature=0, presence_penalty=2) == [3, 300, 301, 699, 3]
    assert draws(xp, 4, temperature=0, frequency_penalty=0.4) == [3, 3, 300, 3]
    assert draws(xp, 2, temperature=0, repetition_penalty=2, prompt=[3]) == [300, 3]
    assert draws(xp, 4, temperature=0, repetition_penalty=9, repetition_context_size=2) == [3, 300, 301, 3]
    assert draws(xp, 1, temperature=0, presence_penalty=2, prompt=[3]) == [3]


@BOTH
def test_a_draw_after_unsettled_tokens_is_the_draw_after_accepting_them(xp):
    penalties = {"frequency_penalty": 0.5, "repetition_penalty": 3, "repetition_context_size": 2}
    expected = draws(xp, 12, **penalties)
    sampler = Sampler(xp, Sampling(seed=1, **penalties), 0, [0], 700)
    assert [sampler.draw(logits(xp), expected[:count]).item() for count in range(12)] == expected


def test_a_seed_fixes_each_choice_and_no_seed_fixes_nothing():
    runs = [
        draws(np, 40),
        draws(mx, 40),
        draws(np, 40, choice=1),
        draws(np, 40, seed=2),
        draws(np, 40, seed=None),
        draws(np, 40, seed=None),
    ]
    assert runs[0] == runs[1] and len(set(map(tuple, runs))) == 5


@BOTH
def test_scores_are_finite_and_sorted(xp):
    score = Scores.of(xp, logits(xp), 301, 5).read()
    assert score.value == pytest.approx(np.log(0.15), abs=1e-5)
    assert ([token for token, _ in score.top[:4]], score.top[4][1]) == (list(CHANCES), -9999)
