import codecs
import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from support.encoders import write_peft_adapter
from support.loaded import last_logits, loaded
from support.seeded import write_reference

from warmlm.errors import StartupError
from warmlm.models.adapters import apply_adapter
from warmlm.models.lora import read_adapter


@pytest.mark.parametrize(
    ("options", "expected"),  # from PEFT 0.22, for the same files
    [
        ({}, [-0.68, -3.5817, 2.7084, -2.4654]),
        ({"use_rslora": True, "alpha_pattern": {"layers.1.self_attn.v_proj": 2}}, [-0.9725, 0.069, 3.5128, -3.4293]),
    ],
)
def test_a_peft_adapter_gives_pefts_logits(tmp_path, options, expected):
    model = loaded(write_reference(tmp_path / "model", "llama"))
    apply_adapter(model, read_adapter(write_peft_adapter(tmp_path / "adapter", **options)))
    assert last_logits(model)[:4] == pytest.approx(expected, abs=1e-3)


def test_an_adapter_finds_the_layers_of_a_nested_language_model(tmp_path):
    model = loaded(write_reference(tmp_path / "model", "gemma3"))
    layers = read_adapter(write_peft_adapter(tmp_path / "adapter")).layers_for(model)
    assert "language_model.model.layers.1.self_attn.v_proj" in layers and len(layers) == 4


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("phi3", {}, "no linear layer model.layers"),
        ("gemma4_text", {}, r"does not fit this model: model.layers.1.self_attn.._proj is \("),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, family, options, words):
    model = loaded(write_reference(tmp_path / "model", family))
    with pytest.raises(StartupError, match=words):
        read_adapter(write_peft_adapter(tmp_path / "adapter", **options)).layers_for(model)


@pytest.mark.parametrize(
    ("family", "method", "keys"),
    [
        ("llama", "lora", None),
        ("llama", "dora", None),
        ("llama", "full", None),
        ("llama", "lora", ["model.embed_tokens", "self_attn.q_proj"]),
        ("qwen3_moe", "lora", None),
    ],
)
def test_each_kind_of_mlx_lm_adapter_gives_the_trained_models_logits(tmp_path, family, method, keys):
    folder = write_reference(tmp_path / "model", family)
    trained = loaded(folder)
    options = {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": keys}
    if method != "full":
        trained.freeze()
        linear_to_lora_layers(trained, 2, options, use_dora=method == "dora")
    noise = {"scale": 0.02, "key": mx.random.key(0)}
    tensors = {name: x + mx.random.normal(x.shape, **noise) for name, x in tree_flatten(trained.trainable_parameters())}
    trained.load_weights(list(tensors.items()), strict=False)
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), tensors)
    config = {"fine_tune_type": method, "num_layers": 2, "lora_parameters": options}
    (tmp_path / "adapter_config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(config).encode())

    model = loaded(folder)
    assert last_logits(model) != pytest.approx(last_logits(trained), abs=1e-3)
    apply_adapter(model, read_adapter(tmp_path))
    assert last_logits(model) == pytest.approx(last_logits(trained), abs=1e-3)
    with pytest.raises(StartupError, match="does not fit"):
        apply_adapter(loaded(write_reference(tmp_path / "other", "gemma4_text")), read_adapter(tmp_path))
