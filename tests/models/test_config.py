import copy

import pytest

from warmlm.errors import StartupError
from warmlm.models.config import ModelConfig

LLAMA = {"model_type": "llama", "max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("stated", "context"),
    [
        (LLAMA, 8192),
        (LLAMA | {"rope_scaling": YARN}, 32768),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 2}}, 16384),
        (LLAMA | {"rope_parameters": YARN | {"rope_theta": 1e4}}, 32768),
        ({"model_type": "mistral3", "text_config": LLAMA | {"rope_parameters": YARN}}, 32768),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, 131072),
        ({"model_type": "gemma3_text", "max_position_embeddings": 32768}, 32768),
        ({"model_type": "roberta", "max_position_embeddings": 514}, 512),
        ({"model_type": "mamba"}, 32768),
    ],
)
def test_the_context_is_the_same_in_every_spelling(stated, context):
    untouched = copy.deepcopy(stated)
    assert ModelConfig(stated).context_length() == context
    assert stated == untouched


def test_a_context_longer_than_the_models_is_refused():
    assert ModelConfig(LLAMA).context_length(100) == 100
    with pytest.raises(StartupError, match="context is 8192"):
        ModelConfig(LLAMA).context_length(8193)


def test_an_override_wins_in_either_spelling():
    new = ModelConfig(LLAMA | {"rope_parameters": {"rope_theta": 5e5}}, overrides={"rope_theta": 50.0}).values
    old = ModelConfig(LLAMA | {"rope_theta": 5e5}, overrides={"rope_parameters": {"rope_theta": 50.0}}).values
    assert new["rope_theta"] == new["rope_parameters"]["rope_theta"] == old["rope_theta"] == 50.0


def test_two_rope_bases_are_reported(caplog):
    assert ModelConfig(LLAMA | {"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e4}}).values["rope_theta"] == 1e6
    assert "two values of rope_theta" in caplog.text


@pytest.mark.parametrize(
    "stated",
    [
        LLAMA | {"rope_parameters": "yarn"},
        LLAMA | {"text_config": [1]},
        {"model_type": "gemma3_text", "layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(stated):
    with pytest.raises(StartupError, match="configuration is not valid"):
        ModelConfig(stated).context_length()


def test_only_stated_sampling_options_are_given():
    assert ModelConfig(LLAMA).sampling == {}
    assert ModelConfig(LLAMA, {"do_sample": False, "top_k": -1, "top_p": None}).sampling == {
        "temperature": 0,
        "top_k": 0,
    }
