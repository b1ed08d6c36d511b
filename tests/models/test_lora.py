import pytest
from support.encoders import write_peft_adapter
from support.loaded import last_logits, loaded
from support.seeded import write_reference

from warmlm.errors import StartupError
from warmlm.models.lora import apply_adapter, read_adapter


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
