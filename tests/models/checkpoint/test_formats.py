"""Weights that another library quantised give the logits of their values, or are refused by name."""

import json
import random

import mlx.core as mx
import numpy as np
import pytest
from support import formats
from support.formats import awq, compressed, fp8, gptq, pack_quantized, requantized
from support.loaded import change_json, last_logits, loaded
from support.mtp import write_with_head
from support.pictures import write_vision_model
from support.seeded import write_reference

from warmlm.errors import StartupError
from warmlm.models.checkpoint.formats.fp8 import decode
from warmlm.models.checkpoint.formats.scheme import scheme_of
from warmlm.models.load import load_model
from warmlm.models.mtp import load_mtp_head
from warmlm.models.store import copies
from warmlm.models.store.resolver import open_checkpoint
from warmlm.models.vision.processor import Processor
from warmlm.models.weights import bytes_of, weights_of
from warmlm.settings import Settings

ONE = np.ones((), np.float32)
FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [48, 48]}  # they do not divide the layers
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
FLOAT_8 = {"num_bits": 8, "type": "float"}
READ = {
    "mistral": (fp8(scale_shape=(), activation_scale=ONE), FP8 | {"weight_block_size": None}),
    "blocks": (fp8(block=(48, 48)), BLOCKS),
    "compressed-rows": (fp8("weight_scale", (1, 999), input_scale=ONE), compressed("float-quantized", **FLOAT_8)),
    "compressed-blocks": (
        fp8("weight_scale", (48, 48)),
        compressed("float-quantized", **FLOAT_8, block_structure=[48, 48]),
    ),
    "modelopt-rows": (
        fp8("weight_scale", (1, 999), -1, k_scale=ONE),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "gptq": (gptq(zero_bias=True), GPTQ),
    "gptq-v2": (gptq(8, zero_offset=0), GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
    "gptq-rows": (gptq(2, 999), GPTQ | {"bits": 2, "group_size": -1, "desc_act": True}),
    "gptq-short-group": (gptq(group_size=96), GPTQ | {"group_size": 96}),
    "awq": (awq(), AWQ),
    "autoround": (gptq(), GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
    "packed": (pack_quantized(), compressed("pack-quantized", group_size=32, actorder="weight")),
    "packed-zeros": (pack_quantized(8, 64, symmetric=False), compressed("pack-quantized", num_bits=8)),
    "int8": (formats.int8, compressed("int-quantized", num_bits=8)),
    "mxfp4": (formats.mxfp4, compressed("mxfp4-pack-quantized", type="float")),
}


def assert_same_logits(folder, plain):
    assert last_logits(loaded(folder)) == pytest.approx(last_logits(loaded(plain)), abs=1e-3)


@pytest.mark.parametrize("name", READ)
def test_a_format_gives_the_logits_of_its_values(folder, name):
    assert_same_logits(folder, requantized(folder, *READ[name]))


@pytest.mark.parametrize("name", ["blocks", "gptq-v2", "packed"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_experts_and_latent_attention_do_too(tmp_path, family, name):
    folder = write_reference(tmp_path / "model", family)
    assert_same_logits(folder, requantized(folder, *READ[name], layers=r"_proj\.weight$"))


def test_modelopt_may_state_its_format_in_a_file_of_its_own(folder):
    plain = requantized(folder, fp8("weight_scale", scale_shape=()), None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_same_logits(folder, plain)


def test_every_e4m3_code_has_its_value_under_each_shape_of_scales():
    codes = mx.array([[[0x01, 0x38, 0x7E, 0xC4]] * 2] * 2, mx.uint8)
    values = np.array([2**-9, 1, 448, -3], np.float32)
    for_experts = decode(codes, mx.array([1.0, 2.0]).reshape(2, 1, 1), (), mx.bfloat16)
    assert np.array_equal(for_experts[:, 0].astype(mx.float32), [values, 2 * values])
    exponents = decode(codes[0], mx.array([[127, 125]] * 2, mx.uint8), (), mx.float32)
    assert np.array_equal(exponents[1], values * [1, 1, 0.25, 0.25])
    modelopt_blocks = decode(codes[0], mx.array([1.0, 3.0]).reshape(1, 1, 2, 1), (), mx.float32)
    assert np.array_equal(modelopt_blocks[1], values * [1, 1, 3, 3])


def test_fp8_is_counted_as_decoded_before_it_is_read(folder):
    plain = requantized(folder, *READ["blocks"])
    sizes = []
    before = mx.get_active_memory()
    model = load_model(open_checkpoint(str(folder)), Settings(), check_size=lambda *size: sizes.append(size))
    assert sizes == [(bytes_of(loaded(plain)), None)]
    assert mx.get_active_memory() - before < bytes_of(model) / 10


@pytest.mark.parametrize("effort", ["none", "high"])
def test_fp8_can_be_quantised_and_its_copy_stands_alone(folder, tmp_path, effort):
    plain = requantized(folder, *READ["blocks"])
    options = {"quantize": 4, "quantize_effort": effort}
    expected = last_logits(loaded(plain, cache_dir=tmp_path / "other", **options))
    assert last_logits(loaded(folder, cache_dir=tmp_path / "cache", **options)) == expected
    (copy,) = copies.list_copies(tmp_path / "cache")
    assert last_logits(loaded(copy.folder)) == expected


def assert_same_weights(ours, theirs):
    assert weights_of(ours).keys() == weights_of(theirs).keys()
    assert all(mx.allclose(array, weights_of(theirs)[name]) for name, array in weights_of(ours).items())


def test_an_mtp_head_is_decoded(tmp_path):
    (tmp_path / "model").mkdir()
    folder = write_with_head(tmp_path / "model", "glm4_moe")
    plain = requantized(folder, *READ["blocks"])
    assert_same_weights(*(load_mtp_head(open_checkpoint(str(each)), loaded(each), None) for each in (folder, plain)))


def test_a_vision_encoder_is_decoded(tmp_path):
    folder = write_vision_model(tmp_path / "model", "idefics3")
    plain = requantized(folder, *READ["mistral"])
    assert_same_logits(folder, plain)
    assert_same_weights(*(Processor(each, 2**30).family.load_encoder() for each in (folder, plain)))


@pytest.mark.parametrize(
    ("encode", "config", "words"),
    [
        (fp8(), None, "needs a quantization_config"),
        (fp8(None), None, "F8_E4M3.*needs a quantization_config"),
        (formats.int8, None, "I8.*needs a quantization_config"),
        (gptq(), None, "qweight.*needs a quantization_config"),
        (fp8(None), FP8, "has no scale"),
        (fp8(stored_type="F8_E5M2"), FP8, "F8_E5M2"),
        (fp8(stored_type="U8"), FP8, "does not belong"),
        (fp8(block=(24, 24)), FP8, "3 scales do not fit 64 weights"),
        (gptq(), FP8, "qweight.*does not belong"),
        (gptq(), AWQ, "does not map"),
        (gptq(shuffled=True), GPTQ, "activation order"),
        (gptq(group_size=16), GPTQ | {"group_size": 16}, "groups of 16"),
        (gptq(), GPTQ | {"desc_act": True}, "desc_act"),
        (gptq(), GPTQ | {"bits": 3}, "GPTQ at 3 bits"),
        (gptq(), GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (awq(), AWQ | {"version": "gemv"}, "AWQ in the gemv layout"),
        (pack_quantized(), compressed("pack-quantized", actorder="group"), "actorder"),
        (pack_quantized(), compressed("nvfp4-pack-quantized"), "nvfp4"),
        (pack_quantized(), compressed("pack-quantized") | {"transform_config": {"config_groups": 1}}, "transforms"),
        (fp8(), {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        (formats.int8, {"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes"),
        (formats.int8, {"load_in_8bit": True}, "bitsandbytes"),
        (formats.int8, {"quant_method": "tomorrow"}, "tomorrow"),
    ],
)
def test_what_does_not_map_is_refused_with_its_name_and_the_remedy(folder, encode, config, words):
    requantized(folder, encode, config)
    with pytest.raises(StartupError, match=f"{words}.*serve the unquantised model with --quantize"):
        loaded(folder)


def test_a_family_that_rescales_its_weights_refuses_integers(tmp_path):
    folder = write_reference(tmp_path / "model", "falcon_h1")
    requantized(folder, gptq(), GPTQ, layers=r"self_attn.*_proj\.weight$")
    with pytest.raises(StartupError, match=r"GPTQ.*rescales"):
        loaded(folder)


def test_a_conversion_that_kept_the_originals_config_still_loads(folder):
    expected = last_logits(loaded(folder))
    change_json(folder / "config.json", quantization_config=BLOCKS)
    assert last_logits(loaded(folder)) == expected


def test_any_quantization_config_gives_a_scheme():
    dice = random.Random(0)
    junk = [None, -1, 0, 1e999, "x", "", [], [0, "x"], {}, {"a": 1}, True]

    def damaged(value):
        if dice.random() < 0.15:
            return dice.choice(junk)
        return {key: damaged(each) for key, each in value.items()} if isinstance(value, dict) else value

    for _ in range(2000):
        stated = damaged(dice.choice(list(READ.values()))[1])
        scheme = scheme_of({"quantization_config": stated})
        assert bool(scheme) == bool(stated)
        assert not scheme or (scheme.group_size >= 0 and all(size > 0 for size in scheme.block))
