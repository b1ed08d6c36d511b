import io

import mlx.core as mx
import numpy as np
import pytest

from warmlm.errors import RequestError
from warmlm.inference.kv.arrays import Part
from warmlm.inference.request import Sampling
from warmlm.inference.sampling.batch import Draw, sample_batch
from warmlm.inference.sampling.sampler import Sampler
from warmlm.inference.sampling.scores import Scores
from warmlm.inference.sampling.selection import pick_tokens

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
    samplers = [Sampler(xp, Sampling(seed=1, **sampling), choice, [0], 700) for choice in range(1500)]
    row = logits(xp)
    tokens = [each.read()[0] for each in sample_batch(xp, [Draw(sampler, row) for sampler in samplers])]
    assert set(tokens) == {token for token, weight in zip(CHANCES, weights, strict=True) if weight}
    assert [tokens.count(token) / 1500 for token in CHANCES] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.04
    )


def test_a_long_tail_gets_its_share_token_by_token():
    chances = 1 / np.arange(1, 201)
    chances /= chances.sum()
    sampler = Sampler(np, Sampling(seed=1), 0, [0], 200)
    keys = [sampler.noise_key(position) for position in range(20_000)]
    tokens = pick_tokens(np, np.tile(np.log(chances), (len(keys), 1)), [Sampling()] * len(keys), keys)
    expected = len(keys) * chances
    chi_square = ((np.bincount(tokens, minlength=200) - expected) ** 2 / expected).sum()
    assert 140 < chi_square < 260  # three standard deviations around its 199 degrees of freedom


def test_a_draft_model_that_is_nearly_right_guesses_the_token_that_is_drawn():
    row = np.zeros(100, np.float32)
    near = row + np.random.default_rng(0).normal(0, 0.05, 100).astype(np.float32)
    sampler = Sampler(np, Sampling(seed=1), 0, [0], 100)
    assert sum(sampler.guess(near, ahead) == sampler.draw(row, [0] * ahead) for ahead in range(100)) > 85


@BOTH
def test_penalties(xp):
    assert draws(xp, 5, temperature=0, presence_penalty=2) == [3, 300, 301, 699, 3]
    assert draws(xp, 4, temperature=0, frequency_penalty=0.4) == [3, 3, 300, 3]
    assert draws(xp, 2, temperature=0, repetition_penalty=2, prompt=[3]) == [300, 3]
    assert draws(xp, 4, temperature=0, repetition_penalty=9, repetition_context_size=2) == [3, 300, 301, 3]
    assert draws(xp, 1, temperature=0, presence_penalty=2, prompt=[3]) == [3]


@BOTH
def test_a_shared_window_limits_every_penalty_and_reaches_into_the_prompt(xp):
    window = {"temperature": 0, "shared_window": True, "repetition_context_size": 2}
    assert draws(xp, 4, presence_penalty=2, **window) == [3, 300, 301, 3]
    assert draws(xp, 4, frequency_penalty=2, prompt=[3], **window) == [300, 301, 3, 300]


@BOTH
@pytest.mark.parametrize("shared", [False, True])
def test_a_draw_after_unsettled_tokens_is_the_draw_after_accepting_them(xp, shared):
    penalties = {
        "shared_window": shared,
        "frequency_penalty": 0.5,
        "repetition_penalty": 3,
        "repetition_context_size": 2,
    }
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


MIXED = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"top_k": 5},
    {"top_k": 20, "top_p": 0.9, "temperature": 0.6},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"top_k": 3, "logit_bias": {7: 30}, "presence_penalty": 1},
]
WIDTH = 5000


def random_logits(seed, rows):
    return (3 * np.random.default_rng(seed).standard_normal((rows, WIDTH))).astype(np.float32)


def sample(xp, rows, options, seed=0, top=None):
    samplers = [Sampler(xp, Sampling(seed=seed, **each), 0, [0], WIDTH) for each in options]
    return sample_batch(xp, [Draw(each, xp.array(row), [], top) for each, row in zip(samplers, rows, strict=True)])


def test_seeded_answers_stay_as_they_are():
    tokens = [[each.read()[0] for each in sample(np, random_logits(seed, 7), MIXED, seed)] for seed in range(3)]
    assert tokens == [
        [3801, 4338, 477, 4753, 1106, 4300, 7],
        [4912, 3977, 3349, 36, 4571, 1510, 7],
        [2524, 3731, 4480, 1409, 192, 2861, 7],
    ]


@pytest.mark.parametrize("options", [MIXED, MIXED[:4]], ids=["sorted", "selected"])
def test_a_row_gets_the_same_token_in_a_batch_on_the_device_as_alone_on_the_host(options):
    for seed in range(10):
        rows = random_logits(seed, len(options))
        for host, device in zip(*(sample(xp, rows, options, seed, top=4) for xp in (np, mx)), strict=True):
            assert host.read()[0] == device.read()[0]
            assert np.allclose(host.read()[1].top, device.read()[1].top, atol=1e-4)


def test_a_batch_is_one_graph_of_a_fixed_size():
    def operations(count):
        whole = mx.array(random_logits(0, count))
        samplers = [Sampler(mx, Sampling(top_k=20, top_p=0.9), choice, [0], WIDTH) for choice in range(count)]
        samples = sample_batch(mx, [Draw(each, Part(whole, row, row + 1)) for row, each in enumerate(samplers)])
        graph = io.StringIO()
        mx.export_to_dot(graph, *samples[0].arrays)
        return graph.getvalue().count("shape=rectangle")

    assert operations(2) == operations(16)


def test_top_k_and_top_logprobs_never_sort_the_vocabulary_on_the_device(monkeypatch):
    widths = []
    for name in ("sort", "argsort", "argpartition"):
        real = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda x, *a, real=real, **k: (widths.append(x.shape[1]), real(x, *a, **k))[1])
    sample(mx, random_logits(0, 2), [{"top_k": 20, "top_p": 0.9}, {"temperature": 0}], top=20)
    assert 0 < max(widths) <= 20 * 64


@BOTH
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("options", MIXED[:5])
def test_a_nan_in_the_logits_is_an_error_for_its_own_row_only(xp, value, options):
    rows = random_logits(0, 2)
    rows[0, 4000] = value
    bad, good = sample(xp, rows, [options] * 2, top=2)
    assert good.read()[0] == sample(xp, rows[1:], [options])[0].read()[0]
    assert 0 <= bad.token.item() < WIDTH, "it may be the input of a pass that is launched already"
    for read in (bad.read, Scores.of_rows(xp, xp.array(rows), [1, 2], 0).read_all):
        with pytest.raises(RequestError, match="NaN"):
            read()


@BOTH
def test_a_forced_token_is_drawn_whatever_the_logits_say(xp):
    sampler = Sampler(xp, Sampling(top_p=0.5), 0, [0], 700)
    sampler.forced.append(5)
    assert sample_batch(xp, [Draw(sampler, logits(xp))])[0].read() == (5, None)
