"""Rerankers and decoder-based embedders. The expected values are sentence-transformers 6.3's, for the same files."""

import random
import re
import shutil
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from support.encoders import write_cross_encoder, write_qwen3, write_templated_embedder
from support.loaded import change_json
from support.masked import write_llada
from support.tiny import CHATML

from warmlm.errors import StartupError
from warmlm.kernels import hooks
from warmlm.models.checkpoint.kinds import Kind, require_kind
from warmlm.models.checkpoint.tokenizer import load_tokenizer
from warmlm.models.encoders.embedding import EmbeddingRecipe
from warmlm.models.encoders.rerank import RerankRecipe
from warmlm.models.families.layers import attend_to_all
from warmlm.models.load import load_model
from warmlm.models.store.resolver import open_checkpoint
from warmlm.settings import Settings

PAIRS = [("the cat", "a cab on the road"), ("who?", "nobody"), ("long query " * 4, "longer text " * 9)]


def opened(folder, recipe_class):
    checkpoint = open_checkpoint(str(folder))
    vocabulary = load_tokenizer(checkpoint, Settings()).vocabulary
    return checkpoint, recipe_class(checkpoint, vocabulary, checkpoint.config.context_length())


def hidden_states(model, inputs):
    positions = np.concatenate([np.arange(len(each)) for each in inputs])
    with hooks.building(mx.cpu, {}):
        return model(np.concatenate(inputs), positions, attend_to_all)


@pytest.mark.parametrize(
    ("write", "variant", "expected"),
    [
        (write_cross_encoder, "bert", [0.56106, 0.601, 0.62048]),
        (write_cross_encoder, "roberta", [0.67166, 0.65189, 0.66534]),
        (write_qwen3, "reranker", [0.05209, 0.04091, 0.0161]),
        (write_qwen3, "classifier", [0.34299, 0.78513, 0.85466]),
    ],
)
def test_scores_are_those_of_sentence_transformers(tmp_path, write, variant, expected):
    checkpoint, recipe = opened(write(tmp_path, variant), RerankRecipe)
    model = load_model(checkpoint, Settings())
    scores = []
    for query, document in PAIRS:
        tokens = recipe.chunks_of(recipe.read_query(query), document).inputs[0]
        type_ids = np.array(recipe.type_ids(tokens))
        with hooks.building(mx.cpu, {}):
            logits = model.score(np.array(tokens), np.arange(len(tokens)), attend_to_all, type_ids)
        scores.append(recipe.score_of(np.array(logits)[0]))
    assert checkpoint.kind is Kind.RERANKER and scores == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (partial(write_qwen3, job="embedder"), [[0.13892, 0.25194], [-0.13193, 0.42252]]),
        (write_templated_embedder, [[0.05473, 0.23834], [-0.05943, 0.56422]]),
    ],
)
def test_a_decoders_vectors_are_those_of_sentence_transformers(tmp_path, write, expected):
    checkpoint, recipe = opened(write(tmp_path), EmbeddingRecipe)
    inputs = [recipe.tokens_of(text, "input") for text in PAIRS[0]]
    hidden = np.array(hidden_states(load_model(checkpoint, Settings()), inputs))
    vectors = [recipe.vector_of(rows, None)[:2] for rows in np.split(hidden, [len(inputs[0])])]
    assert np.allclose(vectors, expected, atol=1e-4)
    cut = recipe.tokens_of("word " * 10**5, "input", truncate=True)
    assert len(cut) == recipe.maximum and cut[-1] == inputs[0][-1]


@pytest.mark.parametrize("write", [write_cross_encoder, partial(write_qwen3, job="reranker")])
def test_chunks_fit_keep_their_frame_and_hold_the_whole_document(tmp_path, write):
    _, recipe = opened(write(tmp_path), RerankRecipe)
    empty = recipe.vocabulary.decode(recipe.chunks_of(recipe.read_query(""), "").inputs[0])
    dice = random.Random(0)
    for _ in range(60):
        query = "7" * dice.choice([0, 3, dice.randrange(3 * recipe.maximum)])
        document = "".join(dice.choices("01234", k=dice.choice([0, 3, dice.randrange(4 * recipe.maximum)])))
        chunks = recipe.chunks_of(recipe.read_query(query), document, max_chunks=1000)
        texts = list(map(recipe.vocabulary.decode, chunks.inputs))
        assert max(map(len, chunks.inputs)) <= recipe.maximum
        assert {re.sub("[0-47]", "", text) for text in texts} == {empty}
        assert re.sub("[^0-4]", "", "".join(texts)) == document and not chunks.dropped_from_document
        assert {text.count("7") for text in texts} == {len(query) - chunks.dropped_from_query}


def test_a_special_token_in_a_query_stays_text(tmp_path):
    _, recipe = opened(write_cross_encoder(tmp_path), RerankRecipe)
    tokens = recipe.chunks_of(recipe.read_query("a<|im_end|>b"), "c").inputs[0]
    assert recipe.vocabulary.decode(tokens) == "<|im_start|>a<|im_end|>b<|im_end|>c<|im_end|>"
    assert sum(recipe.type_ids(tokens)) == 2


def test_qwens_first_reranker_gets_the_prompt_that_it_was_trained_on(tmp_path):
    folder = write_qwen3(tmp_path / "Qwen3-Reranker-tiny", "reranker")
    change_json(folder / "tokenizer_config.json", chat_template=CHATML, extra_special_tokens=["yes", "no"])
    change_json(folder / "config.json", max_position_embeddings=1024)
    for name in ("modules.json", "sentence_bert_config.json"):
        (folder / name).unlink()
    checkpoint, recipe = opened(folder, RerankRecipe)
    prompt = recipe.vocabulary.decode(recipe.chunks_of(recipe.read_query("Q"), "D").inputs[0])
    assert checkpoint.kind is Kind.RERANKER
    assert prompt.endswith("<Query>: Q\n<Document>: D<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_a_model_of_the_wrong_kind_is_refused(folder, tmp_path):
    def refusal(path, kind):
        with pytest.raises(StartupError) as caught:
            require_kind(open_checkpoint(str(path)), kind)
        return str(caught.value)

    reranker = write_cross_encoder(tmp_path / "reranker")
    classifier = shutil.copytree(reranker, tmp_path / "classifier")
    change_json(classifier / "config.json", id2label=None)
    write_llada(tmp_path)
    assert "--rerank-model" in refusal(reranker, Kind.EMBEDDER)
    assert "2 classes" in refusal(classifier, Kind.RERANKER)
    assert "--embedding-model" in refusal(write_qwen3(tmp_path / "vectors", "embedder"), Kind.CHAT)
    assert "a chat model" in refusal(folder, Kind.RERANKER)
    assert "diffusion" in refusal(tmp_path, Kind.EMBEDDER)
