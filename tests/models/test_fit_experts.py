"""A download is judged with its experts on disk."""

from types import SimpleNamespace

import pytest

from warmlm.errors import StartupError
from warmlm.models import fit
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.checkpoint.gguf.remote import experts_of

GRANITE = {
    "model_type": "granitemoe",
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
}
GRANITE_BYTES = 2_669_000_000


def test_a_download_whose_dense_weights_fit_is_accepted_with_the_speed_to_expect(caplog):
    experts = fit.stated_experts(ModelConfig(GRANITE), GRANITE_BYTES)
    assert experts.nbytes == 24 * 32 * 3 * 2**20
    fit.refuse_download_if_too_large("granite", GRANITE_BYTES, 2**30, None, experts)
    assert "will be read from disk as they are chosen; expect about 4." in caplog.text
    with pytest.raises(StartupError, match=r"leaves out 2\.2 GB of experts"):
        fit.refuse_download_if_too_large("granite", GRANITE_BYTES, 400 * 2**20, None, experts)


def test_a_dense_download_is_still_refused():
    experts = fit.stated_experts(ModelConfig(GRANITE | {"num_local_experts": 0}), GRANITE_BYTES)
    with pytest.raises(StartupError, match=r"--memory-limit\.$"):
        fit.refuse_download_if_too_large("dense", GRANITE_BYTES, 2**30, None, experts)


def test_a_gguf_header_gives_the_size_of_the_experts():
    sizes = {"output.weight": 100, "blk.0.ffn_up_exps.weight": 200, "blk.1.ffn_up_exps.weight": 200}
    tensors = {name: SimpleNamespace(name=name, nbytes=size, shape=(8, 5, 5)) for name, size in sizes.items()}
    experts = experts_of(SimpleNamespace(tensors=tensors, keys={"expert_used_count": 2}), 1000)
    assert (experts.nbytes, experts.blocks, experts.chosen_share) == (800, 2, 0.25)
