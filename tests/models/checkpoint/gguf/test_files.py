"""Finding, reading and refusing GGUF files."""

import json
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from support.ggufs import byte_tokenizer, converted, random_blocks, write_gguf
from support.loaded import last_logits, loaded

import warmlm
from warmlm.errors import StartupError
from warmlm.models.checkpoint.gguf import names
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.load import load_model
from warmlm.models.store import inventory as library
from warmlm.models.store.removal import remove
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings

KEYS, TENSORS = converted("llama", "llama")


def llama(path, keys=None, tensors=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    chosen = {name: each for name, each in (TENSORS | (tensors or {})).items() if each is not None}
    return write_gguf(path, options.pop("architecture", "llama"), KEYS | (keys or {}), chosen, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("gguf") / "whole.gguf")


def test_a_quantised_file_chats_with_its_own_values_on_every_back_end(tiny, tmp_path, monkeypatch):
    keys = KEYS | {"embedding_length": 256, "feed_forward_length": 256, "attention.key_length": 64}
    types = iter(["Q4_K", "Q5_0", "Q8_0", "Q5_K", "Q4_0", "MXFP4", "Q4_1"] * 3)
    blocks = {}
    floats = {}
    for seed, (name, tensor) in enumerate(TENSORS.items()):
        shape = [320 if size == 96 else 4 * size for size in tensor.shape]
        blocks[name] = floats[name] = np.ones(shape)
        if tensor.ndim == 2:
            type_name = next(types)
            blocks[name] = (type_name, random_blocks(type_name, shape, seed))
            floats[name] = gguf.dequantize(blocks[name][1], gguf.GGMLQuantizationType[type_name])

    def scores(file, tensors):
        path = write_gguf(tmp_path / file, "llama", keys, tensors, byte_tokenizer(tiny()))
        with warmlm.Model(str(path), cache_disk=0, threads=1) as model:
            reply = model.chat("the cab", max_tokens=1, temperature=0, logprobs=True, top_logprobs=3)
        return reply.prompt_tokens, [each["logprob"] for each in reply.logprobs["content"][0]["top_logprobs"]]

    count, expected = scores("floats.gguf", floats)
    assert scores("kernels.gguf", blocks) == (count, pytest.approx(expected, abs=0.05))
    monkeypatch.setenv("WARMLM_KERNELS", "stock")
    assert scores("stock.gguf", blocks) == (count, pytest.approx(expected, abs=0.005))


def test_a_split_file_is_read_whole_and_a_missing_part_is_named(whole, tmp_path):
    llama(tmp_path / "tiny.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert last_logits(loaded(parts[1])) == last_logits(loaded(tmp_path)) == last_logits(loaded(whole))
    parts[2].unlink()
    with pytest.raises(StartupError, match=r"tiny-00003-of-00003\.gguf is missing"):
        loaded(parts[0])


def test_a_model_in_ollamas_store_is_read_in_place(whole, tmp_path, monkeypatch):
    blobs = {"model": whole.read_bytes(), "params": b'{"temperature": 0.6, "repeat_penalty": 1.1}'}
    layers = []
    (tmp_path / "blobs").mkdir()
    for digit, (role, data) in enumerate(blobs.items()):
        (tmp_path / f"blobs/sha256-{str(digit) * 64}").write_bytes(data)
        layers.append({"mediaType": f"application/vnd.ollama.image.{role}", "digest": f"sha256:{str(digit) * 64}"})
    manifest = tmp_path / "manifests/registry.ollama.ai/library/tiny3.2/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert last_logits(loaded("tiny3.2")) == last_logits(loaded(whole))
    assert open_checkpoint("tiny3.2:latest").config.sampling == {
        "temperature": 0.6,
        "repetition_penalty": 1.1,
        "repetition_context_size": 64,
    }
    with pytest.raises(StartupError, match=r"not on this machine.*Did you mean tiny3.2"):
        open_checkpoint("tiny3.2:8b")


def test_a_tag_downloads_lists_and_removes_one_file_of_a_repository(hub, whole, tmp_path):
    folder = hub.repos["owner/tiny-GGUF"] = tmp_path / "repo"
    llama(folder / "tiny-Q4_K_M.gguf")
    llama(folder / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=12)
    (folder / "mmproj-F16.gguf").write_bytes(b"a vision encoder")
    with pytest.raises(StartupError, match="after a colon: Q8_0, Q4_K_M"):
        open_checkpoint("owner/tiny-GGUF:F16")
    assert last_logits(loaded("hf.co/owner/tiny-GGUF:q8_0")) == last_logits(loaded(whole))
    assert library.pull("owner/tiny-GGUF").name == "owner/tiny-GGUF:Q4_K_M"
    assert len(dict(hub.fetched)) == 3

    hub.repos.clear()
    assert open_checkpoint("owner/tiny-GGUF").path.name == "tiny-Q4_K_M.gguf"
    first, second = library.list_models(tmp_path)
    nbytes = second.nbytes
    assert remove(second.name, tmp_path) == nbytes
    assert library.list_models(tmp_path) == [first]
    assert [entry.name for entry in library.list_folder(folder)] == [
        "tiny-Q4_K_M.gguf",
        "tiny-Q8_0-00001-of-00002.gguf",
    ]


@pytest.mark.parametrize(
    "other",
    [
        *(f"{kind}-Tiny-Q4_K_M.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "mmproj")),
        "Tiny-DFlash-Q4_K_M.gguf",
        "Tiny-assistant.Q4_K_M.gguf",
        "MTP/Tiny-MTP-Q4_K_M.gguf",
    ],
)
def test_a_draft_head_is_not_taken_for_the_model_beside_it(other):
    assert names.choose("owner/Tiny-GGUF", [other, "Tiny-MXFP4.gguf"], None) == "Tiny-MXFP4.gguf"


def test_a_model_may_have_a_draft_heads_word_in_its_name():
    files = ["Big-DSpark-Q8_0.gguf", "Eagle-7B.gguf", "Tiny-MTP-Q8_0.gguf", "Tiny-Q8_0.gguf", "my-assistant.gguf"]
    assert names.models_among(files) == files


def test_a_draft_head_under_any_name_is_not_listed_and_is_refused_as_one(tmp_path):
    llama(tmp_path / "model.gguf")
    head = llama(tmp_path / "small.gguf", architecture="eagle3")
    assert [entry.name for entry in library.list_folder(tmp_path)] == ["model.gguf"]
    assert open_checkpoint(str(tmp_path)).path.name == "model.gguf"
    only_last_layer = llama(tmp_path / "next.gguf", tensors=dict.fromkeys(name for name in TENSORS if "blk.0" in name))
    for file in (head, only_last_layer):
        with pytest.raises(StartupError, match="it is a draft head for another model"):
            open_checkpoint(str(file))


@pytest.mark.parametrize(
    ("file", "tag"),
    [
        ("Qwen3-8B-Q4_K_M.gguf", "Q4_K_M"),
        ("llama-2-7b.Q4_0.gguf", "Q4_0"),
        ("qwen2.5-7b-instruct-q4_k_m-00001-of-00002.gguf", "Q4_K_M"),
        ("gemma-3-4b-it-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("gpt-oss-20b-mxfp4.gguf", "MXFP4"),
        ("model.gguf", "model"),
    ],
)
def test_a_files_tag_is_its_type(file, tag):
    assert names.tag_of(file) == tag


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architecture": "rwkv6"}, "architecture is 'rwkv6'"),
        ({"tensors": {"output.weight": ("IQ2_XXS", np.zeros((96, 66), np.uint8))}}, "IQ2_XXS tensors"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor for model.layers.1.mlp.up_proj"),
        ({"tensors": {"blk.1.new.weight": np.ones(4)}}, "blk.1.new.weight"),
        ({"keys": {"feed_forward_length": 128}}, r"ffn_\w+.weight has the shape"),
        ({"keys": {"block_count": 60000}}, "60000 layers"),
        ({"keys": {"attention.key_length": 2**30}}, "too large"),
    ],
)
def test_what_cannot_run_is_named_before_any_weight_is_read(tmp_path, options, words):
    with pytest.raises(StartupError, match=words):
        checkpoint = open_checkpoint(str(llama(tmp_path / "model.gguf", **options)))
        load_model(checkpoint, Settings(), check_size=lambda *_: pytest.fail("it went on"))


def test_a_file_that_is_cut_short_or_lies_about_a_length_is_refused(whole, tmp_path):
    data = whole.read_bytes()
    huge = struct.pack("<Q", 2**60)
    for damaged in (data[:10], data[:200], data[:-1], data[:8] + huge + data[16:], data[:24] + huge + data[32:]):
        (tmp_path / "damaged.gguf").write_bytes(damaged)
        with pytest.raises(StartupError, match="truncated or damaged"):
            open_checkpoint(str(tmp_path / "damaged.gguf"))


@settings(max_examples=60)
@given(strategies.lists(strategies.tuples(strategies.integers(0, 1700), strategies.integers(0, 255)), max_size=3))
def test_a_damaged_header_loads_or_is_refused_in_a_sentence(whole, changes):
    data = bytearray(whole.read_bytes())
    for place, byte in changes:
        data[place] = byte
    whole.with_name("changed.gguf").write_bytes(data)
    with suppress(StartupError):
        assert len(loaded(whole.with_name("changed.gguf")).layers) == 2


def test_a_sentencepiece_vocabulary_merges_by_score_and_gets_its_bos(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * 259 + list(map(float, pieces.values()))}
    keys |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces), "eot_token_id": 0}
    path = llama(tmp_path / "model.gguf", metadata={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    vocabulary = load_tokenizer(open_checkpoint(str(path)), Settings()).vocabulary
    encoded = [tokens[each] for each in vocabulary.encode("abc</s>aé", add_special=True)]
    assert encoded == ["<s>", "▁a", "bc", "</s>", "▁a", "<0xC3>", "<0xA9>"] and vocabulary.eos == {0, 2}
