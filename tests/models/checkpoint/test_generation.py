"""A setting in a model's files that changes the answer is honoured or refused."""

import json
import random

import pytest
from support.engines import Driven
from support.loaded import change_json, last_logits, loaded
from support.seeded import references, write_reference

from warmlm.errors import StartupError
from warmlm.models.checkpoint.config import ModelConfig
from warmlm.models.store.resolver import open_checkpoint

LLAMA = {"model_type": "llama", "vocab_size": 100}


@pytest.mark.parametrize(
    ("stated", "sampling"),
    [
        ({"temperature": "0.6", "top_k": " 20", "top_p": ".9"}, {"temperature": 0.6, "top_k": 20, "top_p": 0.9}),
        ({"do_sample": "False", "temperature": 0.7}, {"temperature": 0}),
        ({"do_sample": 0}, {"temperature": 0}),
        ({"do_sample": "true", "min_p": "5e-2", "top_p": "null"}, {"min_p": 0.05}),
        (
            {"repetition_penalty": 0, "repetition_context_size": 64},
            {"repetition_penalty": 1, "repetition_context_size": 64},
        ),
        ({"suppress_tokens": [7, "8", 100]}, {"logit_bias": {7: -100, 8: -100}}),
        ({"bad_words_ids": [[2], [9]], "eos_token_id": 2}, {"logit_bias": {9: -100}}),
        ({"sequence_bias": [[[4], 1.5], [[5], float("-inf")]]}, {"logit_bias": {4: 1.5, 5: -100}}),
    ],
)
def test_sampling_settings_are_read_as_they_were_meant(stated, sampling):
    assert ModelConfig(LLAMA, stated).sampling == sampling


def test_end_tokens_and_stop_strings_are_read_as_they_were_meant():
    config = ModelConfig(
        LLAMA | {"eos_token_id": "3"}, {"eos_token_id": ["4", 5.0, -1], "stop_strings": ["42", "null"]}
    )
    assert (config.eos_token_ids, config.stops) == ({3, 4, 5}, ("42", "null"))
    assert ModelConfig(LLAMA, {"stop_strings": "\nUser:"}).stops == ("\nUser:",)


@pytest.mark.parametrize(
    "stated",
    [
        {"temperature": "0,6"},
        {"temperature": -1},
        {"temperature": True},
        {"temperature": float("nan")},
        {"top_p": 95},
        {"top_k": 0.5},
        {"do_sample": "no"},
        {"eos_token_id": "<|im_end|>"},
        {"stop_strings": [1]},
        {"bad_words_ids": [[1, 2]]},
        {"typical_p": 0.9},
        {"no_repeat_ngram_size": "3"},
        {"num_beams": 4},
        {"min_new_tokens": 5},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_at_start_with_its_file_and_key(folder, stated):
    (folder / "generation_config.json").write_text(json.dumps(stated))
    with pytest.raises(StartupError, match=rf"generation_config\.json has {next(iter(stated))}: .*; (make it|remove)"):
        Driven(folder)


def test_the_defaults_that_transformers_once_saved_change_nothing(folder):
    from transformers import GenerationConfig

    change_json(folder / "config.json", **GenerationConfig._get_default_generation_params())
    config = open_checkpoint(str(folder)).config
    config.check_generation()
    assert config.sampling == {}


def test_config_json_has_the_settings_only_if_they_have_no_file_of_their_own(folder):
    change_json(folder / "config.json", temperature=0.3)
    assert open_checkpoint(str(folder)).config.sampling == {"temperature": 0.3}
    (folder / "generation_config.json").write_text('{"max_new_tokens": 2048, "cache_implementation": "hybrid"}')
    assert open_checkpoint(str(folder)).config.sampling == {}


def test_any_settings_are_read_or_refused():
    dice = random.Random(0)
    keys = [
        "top_k",
        "top_p",
        "do_sample",
        "eos_token_id",
        "stop_strings",
        "bad_words_ids",
        "sequence_bias",
        "num_beams",
    ]

    def value(depth):
        if depth and dice.random() < 0.5:
            return [value(depth - 1) for _ in range(dice.randrange(3))]
        return dice.choice([None, True, -2, 1, 0.5, "1", "x", "1e999", float("nan"), 10**400, {}, {"__float__": []}])

    refused = 0
    for _ in range(3000):
        config = ModelConfig(LLAMA, {dice.choice(keys): value(3)})
        try:
            config.check_generation()
        except StartupError:
            refused += 1
        else:
            json.dumps(config.sampling, allow_nan=False)
    assert 0 < refused < 3000


def test_a_config_with_every_value_quoted_gives_the_same_model(tmp_path):
    def quoted(value):
        if isinstance(value, dict):
            return {key: quoted(each) for key, each in value.items()}
        return value if isinstance(value, str | list) else json.dumps(value)

    change_json(write_reference(tmp_path, "llama-yarn") / "config.json", **quoted(references()["llama-yarn"]["config"]))
    assert last_logits(loaded(tmp_path)) == pytest.approx(references()["llama-yarn"]["logits"], abs=2e-3)
    assert open_checkpoint(str(tmp_path)).config.context_length() == 256


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "tie_word_embeddings", "no"),
        ("llama", "max_position_embeddings", "8k"),
        ("llama", "rms_norm_eps", -1e-5),
        ("llama", "hidden_act", "gelu"),
        ("mixtral", "hidden_act", "relu"),
        ("olmoe", "clip_qkv", 8),
        ("gpt_oss", "swiglu_limit", 10),
    ],
)
def test_a_config_value_that_the_model_would_misread_is_refused(tmp_path, name, key, value):
    change_json(write_reference(tmp_path, name) / "config.json", **{key: value})
    with pytest.raises(StartupError, match=rf"config\.json has {key}: "):
        loaded(tmp_path)
