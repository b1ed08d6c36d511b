"""Which models are refused from their config or header alone."""

import subprocess
import sys

import numpy as np
import pytest
from support.ggufs import converted, write_gguf
from support.loaded import change_json

from warmlm.errors import StartupError
from warmlm.models.checkpoint.kinds import Kind
from warmlm.models.families import table
from warmlm.models.store import runnable
from warmlm.models.store.resolver import open_checkpoint

KEYS, TENSORS = converted("llama", "llama")
NO_KERNEL = ("IQ2_XXS", np.zeros((96, 66), np.uint8))


def refusal(path):
    with pytest.raises(StartupError) as caught:
        runnable.refuse_unrunnable(open_checkpoint(str(path)))
    assert str(path.parent) not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "whisper"}, "model type is 'whisper'"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, "no 'gpt2' reranker"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_folder_is_refused_with_the_reason_and_without_its_path(folder, config, words):
    change_json(folder / "config.json", **config)
    assert words in refusal(folder)


@pytest.mark.parametrize("config", [{}, {"model_type": "mistral"}, {"model_type": "new", "model_file": "new.py"}])
def test_a_family_under_another_name_or_with_its_own_code_is_runnable(folder, config):
    change_json(folder / "config.json", **config)
    runnable.refuse_unrunnable(open_checkpoint(str(folder)))


def test_a_tensor_type_with_no_kernel_matters_only_outside_the_draft_head(tmp_path):
    assert "IQ2_XXS" in refusal(write_gguf(tmp_path / "a.gguf", "llama", KEYS, TENSORS | {"output.weight": NO_KERNEL}))
    keys = KEYS | {"block_count": 3, "nextn_predict_layers": 1}
    with_head = write_gguf(tmp_path / "b.gguf", "llama", keys, TENSORS | {"blk.2.ffn_up.weight": NO_KERNEL})
    runnable.refuse_unrunnable(open_checkpoint(str(with_head)))


def test_our_own_types_are_those_that_loading_has():
    listed = {(name, kind) for kind, names in runnable.OWN_TYPES.items() for name in names}
    assert listed == {*table._OWN_FAMILIES, *((name, Kind.CHAT) for name in table.idefics3.MODEL_TYPES)}


def test_the_store_judges_a_folder_without_importing_mlx(folder):
    program = (
        "import sys; from warmlm.models.store import inventory, resolver, runnable; "
        "runnable.refuse_unrunnable(resolver.open_checkpoint(sys.argv[1])); "
        "assert not {'mlx', 'mlx_lm', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True)
