"""The tokenizers that GGUF files describe, and the tokens that end a reply."""

import base64
import json
import struct
from contextlib import suppress

import pytest
from gguf import TokenType
from hypothesis import given, settings, strategies
from support.ggufs import converted, write_gguf
from tokenizers import Tokenizer

from warmlm.models.checkpoint.gguf.checkpoint import GGUFCheckpoint
from warmlm.models.checkpoint.gguf.compat import standard_source
from warmlm.models.checkpoint.gguf.tokenizer import algorithms, tokenizer_files
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.checkpoint.tokenizer.pretrained import load_pretrained
from warmlm.settings import Settings

KEYS, TENSORS = converted("llama", "llama")
LETTERS = ["▁", *map(chr, range(33, 127))]


@pytest.fixture
def vocabulary_of(tmp_path):
    def load(tokens, types=None, template=None, architecture="llama", **keys):
        """A token's type is NORMAL unless `types` has another."""
        token_types = [(types or {}).get(token, TokenType.NORMAL).value for token in tokens]
        keys = {"model": "llama", "tokens": tokens, "token_type": token_types, "add_space_prefix": False, **keys}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        metadata |= {"tokenizer.chat_template": template} if template else {}
        tensors = TENSORS | {"position_embd.weight": TENSORS["token_embd.weight"]}
        path = write_gguf(tmp_path / "model.gguf", architecture, KEYS, tensors, metadata)
        checkpoint = GGUFCheckpoint("model", path)
        vocabulary = load_tokenizer(checkpoint, Settings()).vocabulary
        # Any option sends the files through transformers, which has to make the same of them.
        reference = load_pretrained(checkpoint, Settings(tokenizer_config={"use_fast": True}))
        assert contents(vocabulary.tokenizer) == contents(reference)
        return vocabulary

    return load


def contents(tokenizer):
    return vars(tokenizer) | {"codec": json.loads(tokenizer.codec.backend.to_str())}


def pieces(vocabulary, text):
    return list(map(vocabulary.tokenizer.codec.backend.id_to_token, vocabulary.encode(text, add_special=True)))


def test_markers_that_a_file_types_as_ordinary_are_whole(vocabulary_of):
    control = [
        "<start_of_turn>",
        "<end_of_turn>",
        "<|im_start|>",
        "<｜User｜>",
        "<fim_prefix>",
        "▁<PRE>",
        "<|tool_response>",
    ]
    tokens = ["<unk>", "<bos>", "<stop>", *control, "<think>", "[INST]", "</s>", "<table>", "[0]", *LETTERS]
    template = "[INST]{{ messages[0].content }}<think>"
    types = {"<fim_prefix>": TokenType.USER_DEFINED}
    vocabulary = vocabulary_of(tokens, types, template, bos_token_id=1, eos_token_id=2)
    for marker in [*control, "<stop>"]:
        assert pieces(vocabulary, marker) == ["<bos>", marker] and vocabulary.text_bytes_of(tokens.index(marker)) == b""
    for shown in ("<think>", "[INST]"):
        assert pieces(vocabulary, shown) == ["<bos>", shown] and tokens.index(shown) not in vocabulary.special
    for text in ("</s>", "<table>", "[0]"):
        assert pieces(vocabulary, text) == ["<bos>", *text]


def test_the_tokens_that_keys_name_as_ends_end_a_reply(vocabulary_of):
    roles = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep", "fim_pre", "padding"]
    tokens = [*(f"<{role}_>" for role in roles), "<listed>", *LETTERS]
    ids = {f"{role}_token_id": index for index, role in enumerate(roles)}
    assert vocabulary_of(tokens, **ids, eos_token_ids=[8, 5000]).eos == {0, 1, 2, 3, 4, 5, 8}


def test_the_tokens_that_a_file_suppresses_are_in_its_generation_config(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "llama", KEYS, TENSORS, {"tokenizer.ggml.suppress_tokens": [7, 9]})
    assert GGUFCheckpoint("model", path).config.generation["suppress_tokens"] == [7, 9]


def test_ollamas_gemma_4_merges_as_it_states_and_adds_no_space():
    tokens = ["<pad>", "<eos>", "<bos>", "▁", "a", "b", "c", "ab", "bc"]
    keys = {"model": "llama", "pre": "gemma4", "tokens": tokens, "scores": list(map(float, range(9)))}
    keys |= {"merges": ["a b", "b c"], "bos_token_id": 2, "eos_token_id": 1, "add_bos_token": False}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"general.architecture": "gemma4"}
    files = tokenizer_files(standard_source(metadata, {}).metadata)
    assert Tokenizer.from_buffer(files["tokenizer.json"]).encode("abc a").ids == [2, 7, 6, 3, 4]


@pytest.mark.parametrize(
    ("more_tokens", "keys", "expected"),
    [
        ([], {}, ["cafe", "##s", "!"]),
        (["▁A"], {}, ["Café", "##s", "!"]),
        (["▁A"], {"normalizer.lowercase": True, "normalizer.strip_accents": False}, ["café", "##s", "!"]),
    ],
)
def test_word_pieces_keep_case_and_accents_as_the_model_does(vocabulary_of, more_tokens, keys, expected):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁cafe", "▁café", "▁Café", "s", "▁s", "▁!", *more_tokens]
    ids = {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2}
    vocabulary = vocabulary_of(tokens, architecture="bert", model="bert", **ids, **keys)
    assert pieces(vocabulary, "Cafés! sx") == ["[CLS]", *expected, "[UNK]", "[SEP]"]


def character_map():
    """SentencePiece's table for one replacement, of "x" by "a"."""
    units = [0] * 512
    units[0] = 256 << 10  # the root's children are in the second block
    units[256 ^ ord("x")] = 1 << 10 | 256 | ord("x")  # its value is in the unit beside it
    units[256 ^ ord("x") ^ 1] = 2**31
    return struct.pack("<513I", 2048, *units) + b"a\0"


@pytest.mark.parametrize("table", [list(character_map()), list(base64.b64encode(character_map()).decode())])
def test_a_unigram_vocabulary_takes_the_likeliest_pieces(vocabulary_of, table):
    scores = {"<s>": 0, "<pad>": 0, "</s>": 0, "<unk>": 0, "▁": -3, "a": -3, "b": -3, "▁a": -2, "▁ab": -9, "bb": -1}
    keys = {"scores": list(map(float, scores.values())), "precompiled_charsmap": table, "add_space_prefix": True}
    keys |= {"remove_extra_whitespaces": True, "bos_token_id": 0, "eos_token_id": 2, "unknown_token_id": 3}
    vocabulary = vocabulary_of(list(scores), architecture="bert", model="t5", **keys)
    assert pieces(vocabulary, "  xbb   ?? ") == ["<s>", "▁a", "bb", "▁", "<unk>", "</s>"]
    assert vocabulary.tokenizer.codec.encode_pair("a", "a").ids == [0, 7, 2, 2, 7, 2]


PLACES = strategies.sampled_from([*range(8), *range(4 + 4 * 376, 4 + 4 * 378), 2052, 2053])


@settings(max_examples=200)
@given(strategies.lists(strategies.tuples(PLACES, strategies.integers(0, 255)), max_size=3))
def test_a_damaged_character_map_works_or_is_refused(changes):
    table = bytearray(character_map())
    for place, byte in changes:
        table[place] = byte
    keys = {"scores": [0.0, -1.0], "unknown_token_id": 0, "precompiled_charsmap": table}
    with suppress(ValueError):
        assert algorithms.unigram(["<unk>", "a"], keys).encode("xyé a").ids
