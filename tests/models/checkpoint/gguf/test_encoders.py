"""An embedder or a reranker in a GGUF file gives what its folder does."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.encoders import (
    EXPECTED,
    MIXTURE,
    vectors_of,
    write_cross_encoder,
    write_embedding_gemma,
    write_nomic,
    write_qwen3,
)
from support.ggufs import byte_tokenizer, converted, write_gguf
from support.loaded import loaded

import warmlm
from warmlm.errors import StartupError
from warmlm.models.checkpoint.kinds import Kind, require_kind
from warmlm.models.store.resolver import open_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Hello world",
    "Größe: 310 km², naïve ## café",
    "今天天气很好 😀",
    "Привет! 안녕하세요",
    "def f(x):\n\treturn [x]",
]
SMALL = {"embedding_length": 32, "feed_forward_length": 64, "attention.head_count": 2, "attention.causal": False}
PAIRS = ("the cat", ["a cab on the road", "nobody"])


def tensors_of(folder, architecture):
    """Return a folder's tensors under the names that the `gguf` package gives them."""
    names = gguf.get_tensor_name_map(architecture, 6)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        own = name.removeprefix("roberta.").removeprefix("bert.")
        if own.endswith((".w1", ".w2")):
            stack = tensor.reshape(4, 64, 32)
            own, tensor = f"{own}.weight", stack if own.endswith("1") else stack.swapaxes(1, 2)
        if not own.startswith(("pooler", "embeddings.position_ids")) and not own.endswith("experts.bias"):
            tensors[names.get_name(own, (".weight", ".bias"))] = tensor
    return tensors


def framed_bytes(folder):
    metadata = byte_tokenizer(folder)
    return metadata | {"tokenizer.ggml.bos_token_id": metadata["tokenizer.ggml.tokens"].index("<|im_start|>")}


def write_minilm(path, type_name, pooling_type=1):
    folder = open_checkpoint(MINILM).path
    words = (folder / "vocab.txt").read_text().removesuffix("\n").split("\n")
    tokens = [word if word[0] + word[-1] == "[]" else word[2:] if word[:2] == "##" else f"▁{word}" for word in words]
    types = [3 if word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") else 1 for word in words]
    metadata = {"tokenizer.ggml.model": "bert", "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    tensors = tensors_of(folder, gguf.MODEL_ARCH.BERT)
    for name in [name for name in tensors if tensors[name].ndim == 2 and name.startswith(("blk", "token_embd"))]:
        tensors[name] = (type_name, gguf.quantize(tensors[name], gguf.GGMLQuantizationType[type_name]))
    keys = {"block_count": 6, "embedding_length": 384, "feed_forward_length": 1536, "attention.head_count": 12}
    return write_gguf(path, "bert", keys | {"context_length": 512, "pooling_type": pooling_type}, tensors, metadata)


def test_a_trained_embedder_gives_its_folders_vectors_at_16_and_8_bits(tmp_path):
    expected = vectors_of(MINILM, TEXTS)
    assert abs(vectors_of(write_minilm(tmp_path / "f16.gguf", "F16"), TEXTS) - expected).max() < 5e-4
    assert (vectors_of(write_minilm(tmp_path / "q8.gguf", "Q8_0"), TEXTS) * expected).sum(axis=1).min() > 0.998


def write_nomic_file(folder, **changes):
    keys = SMALL | {"block_count": 2, "context_length": 256, "rope.freq_base": 100.0, **changes}
    architecture = gguf.MODEL_ARCH.NOMIC_BERT_MOE if "expert_count" in keys else gguf.MODEL_ARCH.NOMIC_BERT
    tensors = tensors_of(folder, architecture)
    return write_gguf(folder / "model.gguf", gguf.MODEL_ARCH_NAMES[architecture], keys, tensors, framed_bytes(folder))


@pytest.mark.parametrize(("pooling_type", "mode"), [(0, "mean"), (1, "mean"), (2, "cls"), (3, "lasttoken")])
def test_each_pooling_type_gives_the_folders_vectors(tmp_path, pooling_type, mode):
    (write_nomic(tmp_path) / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
    file = write_nomic_file(tmp_path, pooling_type=pooling_type)
    assert np.allclose(vectors_of(file), vectors_of(tmp_path), atol=1e-6)


def test_an_unknown_pooling_type_is_refused(tmp_path):
    with pytest.raises(StartupError, match="its pooling type is 9"):
        open_checkpoint(str(write_nomic_file(write_nomic(tmp_path), pooling_type=9)))


def test_a_decoder_that_attends_both_ways_is_not_run_as_a_causal_one(tmp_path):
    keys, tensors = converted("qwen2", "qwen2")
    with pytest.raises(StartupError, match="is_causal is False"):
        loaded(write_gguf(tmp_path / "model.gguf", "qwen2", keys | {"attention.causal": False}, tensors))


def test_nomics_mixture_gives_the_folders_vectors_but_for_the_bias_that_the_file_lacks(tmp_path):
    weights = load_file(write_nomic(tmp_path, **MIXTURE) / "model.safetensors")
    save_file(weights | {"encoder.layers.1.mlp.experts.bias": np.zeros(32, np.float32)}, tmp_path / "model.safetensors")
    file = write_nomic_file(tmp_path, expert_count=4, expert_used_count=2, moe_every_n_layers=2)
    assert np.allclose(vectors_of(file), vectors_of(tmp_path), atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "dense_names", "norm_name"),
    [("gemma-embedding", ("dense_2", "dense_3"), "output_norm"), ("gemma3", ("dense.0", "dense.1"), "norm")],
)
def test_embedding_gemma_gives_sentence_transformers_vectors(tmp_path, architecture, dense_names, norm_name):
    tensors = tensors_of(write_embedding_gemma(tmp_path), gguf.MODEL_ARCH.GEMMA_EMBEDDING)
    tensors = {name: tensor + ("norm" in name) for name, tensor in tensors.items()}
    tensors[f"{norm_name}.weight"] = tensors.pop("output_norm.weight")
    for index, name in enumerate(dense_names, 2):
        tensors[f"{name}.weight"] = load_file(tmp_path / f"{index}_Dense/model.safetensors")["linear.weight"]
    keys = converted("gemma3_text", "gemma3")[0] | {"block_count": 6, "rope.freq_base_swa": 50.0, "pooling_type": 1}
    file = write_gguf(tmp_path / "model.gguf", architecture, keys, tensors, framed_bytes(tmp_path))
    assert np.allclose(vectors_of(file)[:, :2], EXPECTED["gemma"], atol=3e-5)


def scores_of(path):
    with warmlm.Model(str(path), cache_disk=0, threads=1) as model:
        return model.rerank(*PAIRS)


def write_reranker_file(folder, **changes):
    tensors = tensors_of(write_cross_encoder(folder, "roberta"), gguf.MODEL_ARCH.BERT)
    tensors["position_embd.weight"] = tensors["position_embd.weight"][2:]
    tensors = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    keys = SMALL | {"block_count": 1, "context_length": 64}
    return write_gguf(folder / "model.gguf", "bert", keys, tensors, framed_bytes(folder))


def test_a_roberta_reranker_gives_its_folders_scores(tmp_path):
    assert scores_of(write_reranker_file(tmp_path)) == pytest.approx(scores_of(tmp_path), abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cls.weight": None, "cls.bias": None}, "pooler was left out"),
        ({"cls.output.weight": np.ones((3, 32))}, "3 classes"),
    ],
)
def test_a_head_that_gives_no_right_score_is_refused(tmp_path, changes, words):
    with pytest.raises(StartupError, match=words):
        require_kind(open_checkpoint(str(write_reranker_file(tmp_path, **changes))), Kind.RERANKER)


def test_a_qwen3_reranker_scores_by_its_rows_for_yes_and_no(tmp_path):
    tensors = tensors_of(write_qwen3(tmp_path, "reranker"), gguf.MODEL_ARCH.QWEN3)
    tensors["cls.output.weight"] = tensors.pop("output.weight")[[70, 80]]
    keys = converted("qwen3", "qwen3")[0] | {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]}
    prompt = {"tokenizer.chat_template.rerank": "<|im_start|>{query}\nText: {document}\n<|im_end|>"}
    file = write_gguf(tmp_path / "model.gguf", "qwen3", keys, tensors, byte_tokenizer(tmp_path) | prompt)
    assert scores_of(file) == pytest.approx(scores_of(tmp_path), abs=1e-5)
