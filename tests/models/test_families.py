"""Each family, as transformers saves it today, gives transformers' logits."""

import pytest
from support.loaded import last_logits, loaded
from support.seeded import references, write_reference


@pytest.mark.parametrize("name", references())
def test_logits_are_those_of_transformers(name, tmp_path):
    context = 64 if name.endswith("-shortrope") else None
    logits = last_logits(loaded(write_reference(tmp_path, name), max_seq_len=context))
    assert logits == pytest.approx(references()[name]["logits"], abs=2e-3)
