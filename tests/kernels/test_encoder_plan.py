"""An encoder's plan gives what its graph does, and the same bits however the inputs are batched or sliced."""

import random

import numpy as np
import pytest
from support.encoders import write_cross_encoder, write_nomic
from support.engines import TIERS, backend, needs_kernels

from warmlm.inference.runners.encoder import Slicer
from warmlm.inference.runners.encoder_plan import plan_for
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.families.layers import attend_to_all
from warmlm.models.load import load_model
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings

pytestmark = needs_kernels

DICE = random.Random(0)
INPUTS = [DICE.choices(range(5, 90), k=length) for length in (1, 2, 7, 7, 30)]


def finished(slices):
    """Return the result, and the number of slices."""
    count = 1
    while True:
        try:
            next(slices)
        except StopIteration as end:
            return end.value, count
        count += 1


def forward(model, tokens, type_ids):
    arguments = (np.array(tokens), np.arange(len(tokens)), attend_to_all, np.array(type_ids or [0]))
    return getattr(model, "score", model)(*arguments)


def load(folder, kind, tier):
    model = load_model(open_checkpoint(str(folder)), Settings(), kind=kind)
    slicer = Slicer(model, backend(tier), lambda: forward(model, [5, 6], None))
    return model, slicer, plan_for(model, backend(tier), slicer)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("family", ["embedder", "bert", "roberta"])
def test_a_plan_gives_the_graphs_output_in_any_batch_and_any_slices(tmp_path, tier, family):
    if family == "embedder":
        model, slicer, plan = load("sentence-transformers/all-MiniLM-L6-v2", Kind.EMBEDDER, tier)
    else:
        model, slicer, plan = load(write_cross_encoder(tmp_path, family), Kind.RERANKER, tier)
    segments = [[int(family == "bert" and place > 2) for place in range(len(each))] for each in INPUTS]
    together, slices = finished(plan.run(INPUTS, segments, whole=False))
    assert slices == len(model.layers)

    alone = []
    for tokens, type_ids in zip(INPUTS, segments, strict=True):
        alone.append(finished(plan.run([tokens], [type_ids], whole=True))[0])
        with slicer.building():
            np.testing.assert_allclose(alone[-1], forward(model, tokens, type_ids), atol=1e-5)
    assert np.array_equal(together, np.concatenate(alone))


def test_an_encoder_whose_attention_depends_on_the_inputs_length_has_none(tmp_path):
    assert load(write_nomic(tmp_path), Kind.EMBEDDER, TIERS[0])[2] is None
