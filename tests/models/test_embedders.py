"""Nomic's BERT, MPNet, EmbeddingGemma and dense layers, from folders."""

import json
import math
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from support.encoders import (
    EXPECTED,
    MIXTURE,
    add_dense_modules,
    vectors_of,
    write_embedding_gemma,
    write_mpnet,
    write_nomic,
)
from support.loaded import change_json, loaded
from support.seeded import seeded_weights

from warmlm.errors import StartupError
from warmlm.kernels import hooks

TANH = "torch.nn.modules.activation.Tanh"


def nomic_as_transformers_states_it(folder):
    config = {"model_type": "nomic_bert", "vocab_size": 320, "hidden_size": 32, "intermediate_size": 64}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256}
    config |= {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}
    (write_nomic(folder) / "config.json").write_text(json.dumps(config | {"max_trained_positions": 32}))
    return folder


@pytest.mark.parametrize("kernels", ["", "stock"])
@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_mpnet, "mpnet"),
        (lambda folder: add_dense_modules(write_mpnet(folder), [32, 20], TANH, bias=True), "mpnet with tanh"),
        (write_nomic, "nomic"),
        (partial(write_nomic, rotary_scaling_factor=2, max_trained_positions=32), "scaled nomic"),
        (nomic_as_transformers_states_it, "scaled nomic"),
        (write_embedding_gemma, "gemma"),
    ],
)
def test_vectors_are_those_of_sentence_transformers(tmp_path, monkeypatch, write, name, kernels):
    monkeypatch.setenv("WARMLM_KERNELS", kernels)
    assert np.allclose(vectors_of(write(tmp_path))[:, :2], EXPECTED[name], atol=3e-5)


def test_nomics_experts_are_weighted_by_their_probability_and_share_one_bias(tmp_path):
    shapes = {"router.layer.weight": [4, 32], "experts.mlp.w1": [256, 32], "experts.mlp.w2": [256, 32]}
    shapes["experts.bias"] = [32]
    router, ups, downs, bias = seeded_weights(
        {f"encoder.layers.1.mlp.{name}": shapes[name] for name in shapes}
    ).values()
    x = np.linspace(-1, 1, 32, dtype=np.float32)
    probabilities = np.exp(router @ x) / np.exp(router @ x).sum()
    expected = bias.copy()
    for expert in np.argsort(-probabilities)[:2]:
        inner = ups.reshape(4, 64, 32)[expert] @ x
        activated = np.array([value * (1 + math.erf(value / 2**0.5)) / 2 for value in inner])
        expected += probabilities[expert] * activated @ downs.reshape(4, 64, 32)[expert]
    mixture = loaded(write_nomic(tmp_path, **MIXTURE)).layers[1].mixture
    with hooks.building(mx.cpu, {}):
        assert np.allclose(mixture(mx.array(x)[None])[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("write", "changes"),
    [
        (write_nomic, {"prenorm": True}),
        (write_nomic, {"rotary_emb_fraction": 0.5}),
        (write_nomic, {"activation_function": "geglu"}),
        (partial(write_nomic, **MIXTURE), {"moe_normalize_expert_weights": True}),
        (write_mpnet, {"relative_attention_num_buckets": 64}),
        (write_embedding_gemma, {"use_bidirectional_attention": False}),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_refused(tmp_path, write, changes):
    change_json(write(tmp_path) / "config.json", **changes)
    with pytest.raises(StartupError, match=r"is supported|causal"):
        loaded(tmp_path)


def test_a_download_has_the_weights_of_its_dense_modules(hub, tmp_path):
    hub.repos["owner/vectors"] = add_dense_modules(write_mpnet(tmp_path / "repo"), [32, 20], TANH, bias=True)
    assert np.allclose(vectors_of("owner/vectors")[:, :2], EXPECTED["mpnet with tanh"], atol=3e-5)


def test_a_dense_module_that_cannot_be_applied_is_refused(tmp_path):
    def refusal(name, sizes, activation=TANH, missing=False):
        folder = add_dense_modules(write_mpnet(tmp_path / name), sizes, activation, bias=False)
        if missing:
            (folder / "2_Dense/model.safetensors").unlink()
        with pytest.raises(StartupError) as caught:
            vectors_of(folder)
        return str(caught.value)

    assert "does not fit" in refusal("wide", [48, 8])
    assert "a kind of Dense module" in refusal("relu", [32, 8], "torch.nn.ReLU")
    assert "2_Dense/model.safetensors" in refusal("bare", [32, 8], missing=True)
