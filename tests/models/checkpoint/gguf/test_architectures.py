"""A converted checkpoint gives the logits that transformers gave for the original."""

import numpy as np
import pytest
from support.ggufs import GEMMA_4, LATENT, SLIDING, SSM, converted, write_gguf
from support.loaded import last_logits, loaded
from support.seeded import references

LONG_ROPE = {"rope_factors_long.weight": [3.0] * 8, "rope_factors_short.weight": [1.5] * 8}


def llama_3_factors():
    turns = 64 / (2 * np.pi * 300 ** (np.arange(8) / 8))
    kept = np.clip((turns - 1) / 3, 0, 1)
    return 1 / (kept + (1 - kept) / 8)


CASES = [
    ("llama-3", "llama", {}, {"rope_freqs.weight": llama_3_factors()}),
    ("mixtral", "llama", {}, {}),
    ("qwen2", "qwen2", {}, {}),
    ("qwen3-yarn", "qwen3", {}, {}),
    ("qwen3_moe", "qwen3moe", {}, {}),
    (
        "qwen3_5_moe_text",
        "qwen35moe",
        SSM | {"ssm.group_count": 2, "rope.dimension_count": 8, "expert_shared_feed_forward_length": 32},
        {},
    ),
    ("gemma3_text", "gemma3", SLIDING, {}),
    ("gemma4_text", "gemma4", GEMMA_4, {"rope_freqs.weight": [1.0] * 4 + [1e30] * 12}),
    ("phi3-longrope", "phi3", {"rope.scaling.original_context_length": 32}, LONG_ROPE),
    ("gpt_oss", "gpt-oss", {}, {}),
    (
        "granitemoehybrid",
        "granitehybrid",
        SSM | {"ssm.group_count": 1, "rope.scaling.finetuned": False, "expert_shared_feed_forward_length": 64},
        {},
    ),
    ("lfm2", "lfm2", {"shortconv.l_cache": 3, "feed_forward_length": 64}, {}),
    ("glm4_moe_lite", "deepseek2", LATENT, {}),
]


@pytest.mark.parametrize(("name", "architecture", "more_keys", "more_tensors"), CASES, ids=[case[0] for case in CASES])
def test_logits_are_those_of_transformers(tmp_path, name, architecture, more_keys, more_tensors):
    keys, tensors = converted(name, architecture)
    path = write_gguf(tmp_path / "model.gguf", architecture, keys | more_keys, tensors | more_tensors)
    assert last_logits(loaded(path)) == pytest.approx(references()[name]["logits"], abs=2e-3)
