import copy

import pytest

from warmlm.errors import StartupError
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.families.defaults import DEFAULTS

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


@pytest.mark.parametrize(
    ("stated", "base"),
    [
        ({"rope_theta": 1e6, "rope_parameters": {"rope_theta": 1e4}}, 1e4),
        ({"rope_theta": 1e6, "rope_scaling": YARN | {"rope_theta": 1e4}}, 1e4),
        ({"rope_theta": 1e6, "rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e4}}, 1e6),
        ({"model_type": "starcoder2"}, 1e4),
    ],
)
def test_the_rope_base_is_the_one_that_transformers_takes(stated, base):
    from transformers import AutoConfig

    assert AutoConfig.for_model(**copy.deepcopy(LLAMA | stated)).rope_parameters["rope_theta"] == base
    values = ModelConfig(LLAMA | stated).values
    assert values["rope_theta"] == ModelConfig(values).values["rope_theta"] == base


@pytest.mark.parametrize("family", DEFAULTS)
def test_the_defaults_are_those_of_transformers(family):
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[f"{family}_text" if f"{family}_text" in CONFIG_MAPPING else family]
    made = kind()
    theirs = made.to_dict() | (getattr(made, "rope_parameters", None) or {})
    for key, value in DEFAULTS[family].items():
        default = theirs.get(key) or getattr(kind, key, value)  # a window that is switched off is saved as null
        assert (tuple(default) if isinstance(default, list) else default) == value, key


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
