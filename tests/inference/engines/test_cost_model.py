"""The cost model, against simulated machines."""

import random

import pytest

from warmlm.inference.engines.decode.cost_model import CostModel


def prefill(costs, tokens, seconds_of, decoding=0):
    """Return the chunks and the seconds that a prompt takes. `seconds_of` is given a pass's rows and its depth."""
    chunks, total = [], 0
    while sum(chunks) < tokens:
        rows = min(costs.chunk_tokens(decoding), tokens - sum(chunks))
        seconds = seconds_of(rows, sum(chunks))
        costs.observe_prefill(rows, seconds)
        chunks.append(rows)
        total += seconds
    return chunks, total


@pytest.mark.parametrize(
    ("row_cost", "rate", "drafting", "lengths"),
    [
        (0.01, 0.95, 0, range(14, 17)),
        (0.2, 0.7, 0, range(2, 5)),
        (0.2, 0.1, 0, [0]),
        (1, 0.95, 0, [0]),
        (0.01, 0.7, 0.8, [0]),
    ],
)
def test_the_draft_length_follows_acceptance_and_measured_cost(row_cost, rate, drafting, lengths):
    costs = CostModel(1, 256)
    for rows in (1, 2, 4, 8, 16, 32) * 40:
        costs.observe_decode(rows, 1 + row_cost * (rows - 1))
    assert costs.draft_lengths([[rate**n for n in range(1, 17)]], lambda length: drafting * length)[0] in lengths


def test_a_prefill_is_cut_to_a_second_or_to_a_few_of_a_streams_steps():
    costs = CostModel(0.03, 256)
    costs.observe_prefill(100, 0.799)
    assert (costs.chunk_tokens(decoding=0), costs.chunk_tokens(decoding=1)) == (125, 22)


@pytest.mark.parametrize("decoding", [0, 1])
@pytest.mark.parametrize("fixed", [0.3, 2, 20])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_fixed_cost_for_each_pass_does_not_shrink_the_chunks(fixed, decoding, noise):
    dice = random.Random(0)

    def seconds_of(rows, depth):
        return (fixed * (0.1 + depth / 20_000) + 0.002 * rows) * dice.uniform(1 - noise, 1 + noise)

    _, total = prefill(CostModel(0.02, 256), 20_000, seconds_of, decoding)
    best = sum(seconds_of(256, depth) for depth in range(0, 20_000, 256))
    assert total < 1.5 * best


@pytest.mark.parametrize("noise", [0, 0.1])
def test_chunks_do_shrink_as_attention_grows_dearer(noise):
    dice = random.Random(0)

    def seconds_of(rows, depth):
        return (0.02 + rows * (0.004 + depth * 2e-6)) * dice.uniform(1 - noise, 1 + noise)

    chunks, _ = prefill(CostModel(0.02, 256), 20_000, seconds_of)
    times = [seconds_of(rows, sum(chunks[:index])) for index, rows in enumerate(chunks)]
    assert max(times) < 2.5 and sum(times) / len(times) < 1.15


def test_a_gpu_gets_whole_chunks_alone_and_never_small_ones():
    costs = CostModel(0.02, 2048, large_chunks=True)
    assert set(prefill(costs, 20_480, lambda rows, depth: 3 + 0.01 * rows)[0]) == {2048}
    assert set(prefill(CostModel(0.02, 2048, large_chunks=True), 2560, lambda rows, depth: 0.01 * rows, 1)[0]) == {256}


@pytest.mark.parametrize("streams", [1, 4])
def test_drafts_stop_when_any_pass_with_one_is_dear(streams):
    costs, total, tokens = CostModel(0.02, 256), 0, 0
    costs.observe_prefill(200, 0.4)
    assert any(costs.draft_lengths([[0.8]] * streams, lambda length: 0))
    chances = [0.8**n for n in range(1, 9)]
    plain = 0.02 * (1 + 0.1 * (streams - 1))
    for _ in range(2000):
        lengths = costs.draft_lengths([chances] * streams, lambda length: 0)
        seconds = plain + 0.002 * sum(lengths) + 0.4 * any(lengths)
        costs.observe_decode(streams + sum(lengths), seconds, drafted=any(lengths))
        total += seconds
        tokens += streams + sum(sum(chances[:length]) for length in lengths)
    assert tokens / total > 0.95 * streams / plain


def test_one_slow_pass_does_not_stop_drafts():
    costs = CostModel(0.02, 256)
    costs.observe_prefill(200, 0.4)
    costs.observe_decode(5, 1.0, drafted=True)
    assert costs.draft_lengths([[0.9, 0.8]], lambda length: 0) == [2]


@pytest.mark.parametrize(("row_cost", "least_speed"), [(0.05, 1.15), (0.45, 0.985), (0.9, 0.985)])
def test_a_slow_first_draft_is_soon_tried_again_and_that_costs_little_if_it_was_right(row_cost, least_speed):
    costs = CostModel(1, 256)
    costs.observe_prefill(200, 20)
    for rows, seconds in [(1, 1)] * 20 + [(2, 1.6)] * 2:
        costs.observe_decode(rows, seconds, drafted=rows > 1)
    chances = [0.25, 0.12, 0.06]
    tokens = seconds = 0
    for _ in range(400):
        (length,) = costs.draft_lengths([chances], lambda length: 0)
        costs.observe_decode(1 + length, 1 + row_cost * length, drafted=length > 0)
        tokens += 1 + sum(chances[:length])
        seconds += 1 + row_cost * length
    assert tokens / seconds > least_speed
