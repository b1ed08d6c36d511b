"""The policy that keeps experts in memory, on slots that only record what they are given."""

import random

import numpy as np
import pytest

from warmlm.kernels.experts.cache import BlockShape, ExpertCache

BLOCKS = 6
EXPERTS = 8
PARTS = 3


class Slots:
    slot_bytes = 10

    def __init__(self):
        self.held = {}
        self.reads = []

    def read(self, slot, block, expert, part):
        self.held[slot, part] = (block, expert)
        self.reads.append((block, expert, part))
        return 1

    def free(self, slot):
        for part in range(PARTS):
            del self.held[slot, part]


@pytest.fixture
def cache():
    return ExpertCache(Slots(), [BlockShape(EXPERTS, PARTS)] * BLOCKS, BLOCKS * EXPERTS)


def run_block(cache, block, chosen, guesses=()):
    uses = np.bincount(chosen, minlength=EXPERTS).tolist()
    cache.request(block, uses, guesses)
    for parts in ([0, 1], [2]):
        delivered = []
        for ready in cache.deliver(block, uses, parts):
            delivered += ready
            for expert in ready:
                assert all(cache.slots.held[cache.slot_of(block, expert), part] == (block, expert) for part in parts)
        assert sorted(delivered) == sorted(set(chosen))


@pytest.mark.parametrize("seed", range(5))
def test_every_chosen_expert_is_delivered_once_whatever_the_memory_does(cache, seed):
    chance = random.Random(seed)
    for _ in range(25):
        rows = chance.choice([1, 1, 4, 200])
        for block in range(chance.choice([BLOCKS, BLOCKS - 1])):
            if chance.random() < 0.2:
                cache.fit(chance.randrange(-50, 400))
            guesses = chance.sample(range(EXPERTS), 2) if rows == 1 and block + 1 < BLOCKS else ()
            run_block(cache, block, chance.choices(range(EXPERTS), k=2 * rows), guesses)
            assert cache.nbytes <= (cache.capacity + EXPERTS) * Slots.slot_bytes
        cache.finish_pass()
    assert not cache.error


def test_a_prefill_reads_each_expert_once_at_most_and_keeps_some_for_the_next(cache):
    cache.fit(3 * EXPERTS * Slots.slot_bytes)
    for _ in range(3):
        cache.slots.reads.clear()
        for block in range(BLOCKS):
            run_block(cache, block, list(range(EXPERTS)) * 50)
        cache.finish_pass()
        assert len(cache.slots.reads) == len(set(cache.slots.reads))
    assert len(cache.slots.reads) <= (BLOCKS - 2) * EXPERTS * PARTS


def test_a_prefill_keeps_the_experts_that_it_has_yet_to_reach(cache):
    cache.fit(3 * EXPERTS * Slots.slot_bytes)
    for block in range(BLOCKS):
        run_block(cache, block, [0, 1, 2, 3] * 5 + [4])
    cache.slots.reads.clear()
    for block in range(BLOCKS):
        run_block(cache, block, list(range(EXPERTS)) * 50)
    assert all(expert >= 4 for _, expert, _ in cache.slots.reads)


def test_favourites_stay_in_memory(cache):
    cache.fit(2 * Slots.slot_bytes)
    for token in range(40):
        if token == 10:
            cache.slots.reads.clear()
        for block in range(BLOCKS):
            run_block(cache, block, [0, 1 + token % (EXPERTS - 1)])
    assert all(expert for _, expert, _ in cache.slots.reads)


def test_guesses_that_are_mostly_wrong_are_no_longer_read(cache):
    for token in range(40):
        if token == 30:
            cache.slots.reads.clear()
        for block in range(BLOCKS):
            run_block(cache, block, [0, 1], [7] if block + 1 < BLOCKS else [])
    assert all(expert != 7 for _, expert, _ in cache.slots.reads)
