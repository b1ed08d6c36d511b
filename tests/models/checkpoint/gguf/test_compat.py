"""A file in the conventions of Ollama's converter gives what the original checkpoint does."""

import gguf
import numpy as np
import pytest
from support.ggufs import GEMMA_4, LATENT, SSM, converted, write_gguf
from support.loaded import last_logits, loaded
from support.seeded import references, seeded_weights

from warmlm.chat.messages import Conversation, Message
from warmlm.errors import StartupError
from warmlm.models.checkpoint.gguf.checkpoint import GGUFCheckpoint
from warmlm.models.checkpoint.gguf.compat import standard_source
from warmlm.models.checkpoint.gguf.header import TensorInfo
from warmlm.models.checkpoint.modelfile import Modelfile
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.settings import Settings

VISION_KEYS = {"vision.block_count": 2, "vision.longest_edge": 2**24, "image_token_id": 248056}
UNREADABLE = ("IQ2_XXS", np.zeros((2, 66), np.uint8))
OTHER_TENSORS = dict.fromkeys(["v.blk.0.attn_q.weight", "mm.0.weight", "a.conv.weight", "mtp.fc.weight"], UNREADABLE)


def renamed(values, *pairs):
    for old, new in pairs:
        assert any(old in name for name in values)
        values = {name.replace(old, new): value for name, value in values.items()}
    return values


def without(values, *names):
    return {name: value for name, value in values.items() if name not in names}


def gemma_3():
    keys, tensors = converted("gemma3_text", "gemma3")
    keys = without(keys, "rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")
    keys |= {"rope.local.freq_base": 50.0, "attention.sliding_window_pattern": [True, False]}
    keys |= {"context_length": 131072, "final_logit_softcapping": 30.0}
    return "gemma3_text", "gemma3", renamed(keys, ("rope.freq_base", "rope.global.freq_base")), tensors


def gemma_4():
    keys, tensors = converted("gemma4_text", "gemma4")
    tensors |= {"rope_freqs.weight": [1.0] * 4 + [1e30] * 12, "model.vision_tower.std_bias": np.ones(4)}
    return "gemma4_text", "gemma4", keys | GEMMA_4, tensors


def gpt_oss():
    keys, tensors = converted("gpt_oss", "gpt-oss")
    names = [("attn_output", "attn_out"), ("post_attention_norm", "ffn_norm"), ("sinks.weight", "sinks")]
    keys = without(keys, "rope.scaling.type", "expert_feed_forward_length")
    return "gpt_oss", "gptoss", keys, renamed(tensors, *names)


def gpt_oss_with_joined_attention():
    name, architecture, keys, tensors = gpt_oss()
    for query in [each for each in tensors if ".attn_q." in each]:
        parts = [tensors.pop(query.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[query.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    return name, architecture, keys, tensors


def lfm_2():
    keys, tensors = converted("lfm2", "lfm2")
    keys |= {"shortconv.l_cache": 3, "feed_forward_length": 96, "attention.head_count_kv": [0, 2]}
    return "lfm2", "lfm2", keys, renamed(tensors, ("token_embd_norm", "output_norm"))


def mistral_3():
    keys, tensors = converted("ministral3", "mistral3")
    keys |= {"rope.scaling.beta_fast": 32.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.1}
    return "ministral3", "mistral3", keys, tensors


def qwen_3_5():
    keys, tensors = converted("qwen3_5_moe_text", "qwen35moe")
    keys |= SSM | {"ssm.group_count": 2, "rope.dimension_count": 8, "expert_shared_feed_forward_length": 32}
    keys |= {"attention.head_count_kv": [0, 2], "feed_forward_length": 0, "rope.dimension_sections": [2, 1, 1]}
    return "qwen3_5_moe_text", "qwen35moe", keys, renamed(tensors, ("ssm_dt.bias", "ssm_dt"))


def glm_4_moe_lite():
    keys, tensors = converted("glm4_moe_lite", "deepseek2")
    keys |= LATENT | {"attention.key_length": 24, "attention.value_length": 16}
    keys |= {"attention.key_length_mla": 40, "attention.value_length_mla": 32}
    return "glm4_moe_lite", "glm4moelite", keys, tensors


def deepseek_3():
    keys, tensors = converted("deepseek_v3", "deepseek2")
    keys |= without(LATENT, "attention.key_length_mla", "attention.value_length_mla")
    keys |= {"attention.key_length": 24, "attention.value_length": 16}
    keys |= {"expert_weights_scale": 2.5, "rope.scaling.yarn_log_multiplier": 0.1}
    original = seeded_weights(references()["deepseek_v3"]["shapes"])
    for index in (0, 1):
        del tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"]
        tensors[f"blk.{index}.attn_kv_b.weight"] = original[f"model.layers.{index}.self_attn.kv_b_proj.weight"]
    return "deepseek_v3", "deepseek2", keys, tensors


def qwen_2_5_vl():
    return "qwen2_5_vl", "qwen25vl", *converted("qwen2_5_vl", "qwen2")


def qwen_3_vl():
    return "qwen3_vl", "qwen3vl", *converted("qwen3_vl", "qwen3")


def qwen_3_vl_moe():
    return "qwen3_moe", "qwen3vlmoe", *converted("qwen3_moe", "qwen3moe")


@pytest.mark.parametrize(
    "make",
    [
        *(gemma_3, gemma_4, gpt_oss, gpt_oss_with_joined_attention, lfm_2, mistral_3),
        *(qwen_3_5, glm_4_moe_lite, deepseek_3, qwen_2_5_vl, qwen_3_vl, qwen_3_vl_moe),
    ],
)
def test_logits_are_those_of_transformers(tmp_path, make):
    name, architecture, keys, tensors = make()
    path = write_gguf(tmp_path / "blob", architecture, keys | VISION_KEYS, tensors | OTHER_TENSORS)
    assert last_logits(loaded(path)) == pytest.approx(references()[name]["logits"], abs=2e-3)


def source_of(architecture, keys=None, tensors=(), **tokenizer):
    metadata = {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    infos = {name: TensorInfo(name, "F32", (2, 4), None, 0, 32) for name in ("token_embd.weight", *tensors)}
    return standard_source(metadata | {"general.architecture": architecture}, infos)


@pytest.mark.parametrize(
    ("architecture", "stated", "tokens", "right"),
    [
        ("gptoss", "default", [], "gpt-4o"),
        ("glm4moelite", "llama-bpe", [], "glm4"),
        ("lfm2", "default", [], "lfm2"),
        ("mistral3", "default", [], "tekken"),
        ("qwen25vl", "default", [], "qwen2"),
        ("qwen2", "deepseek-r1-qwen", [], "deepseek-r1-qwen"),
        ("llama", "", ["<|eot_id|>"], "llama-bpe"),
        ("llama", "smaug-bpe", ["<|eot_id|>"], "smaug-bpe"),
        ("llama", "default", ["</s>"], "default"),
    ],
)
def test_a_file_gets_its_familys_pre_tokenizer(architecture, stated, tokens, right):
    source = source_of(architecture, {"attention.key_length": 8}, pre=stated, tokens=tokens)
    assert source.metadata["tokenizer.ggml.pre"] == right


def test_gemma_4s_scale_for_each_expert_gets_llama_cpps_name():
    assert "blk.3.ffn_down_exps.scale" in source_of("gemma4", tensors=["blk.3.ffn_gate_inp.per_expert_scale"]).tensors


def test_a_gemma_3_file_of_llama_cpps_keeps_what_it_states():
    keys = {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-5, "final_logit_softcapping": 30.0}
    assert source_of("gemma3", keys | {"attention.sliding_window": 8}).keys == keys | {"attention.sliding_window": 8}


def test_gemma_3_without_its_manifest_has_its_turns_and_no_token_past_its_embedding(tmp_path):
    _, architecture, keys, tensors = gemma_3()
    tokens = ["<pad>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "\n", *map(chr, range(33, 123)), "<image>"]
    words = {"model": "llama", "tokens": tokens, "token_type": [gguf.TokenType.NORMAL.value] * 97}
    path = write_gguf(tmp_path / "blob", architecture, keys, tensors, {f"tokenizer.ggml.{k}": words[k] for k in words})
    tokenizer = load_tokenizer(GGUFCheckpoint("blob", path), Settings())
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Bye")]
    assert tokenizer.template.apply(Conversation(tuple(Message(*turn) for turn in turns))) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello.<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )
    assert len(tokenizer.vocabulary) == 96
    files = GGUFCheckpoint("gemma3:1b", path, modelfile=Modelfile(template="{{ .Prompt }}!")).tokenizer_files()
    assert b'"chat_template": null' in files["tokenizer_config.json"]


@pytest.mark.parametrize(
    "architecture",
    ["gemma3n", "qwen3next", "llama4", "mllama", "olmo3", "glmocr", "deepseekocr", "nemotron_h_omni", "laguna"],
)
def test_a_family_that_is_not_served_is_refused_by_name(tmp_path, architecture):
    path = write_gguf(tmp_path / "blob", architecture, *converted("llama", "llama"))
    with pytest.raises(StartupError, match=f"its architecture is '{architecture}'"):
        GGUFCheckpoint("blob", path)
