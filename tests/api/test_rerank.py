import json
import threading
import time

import pytest
from support.servers import in_process, wait_until

from warmlm.api.openai import rerank
from warmlm.api.parse.fields import Fields
from warmlm.chat.vocabulary import Vocabulary
from warmlm.errors import RequestError

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
PATH = "/v1/rerank"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Cats sleep a lot.", "Berlin has a population of 3.5 million people.", "Berlin is known for its museums."]
ONE_CHUNK = "word " * (512 - 7 - 3)  # the context, less the query and three special tokens


@pytest.fixture(scope="module")
def ranker():
    with in_process(MODEL, rerank_model=MODEL) as client:
        yield client


def test_documents_come_back_best_first_with_their_indexes(ranker):
    results = ranker.post(PATH, query=QUERY, documents=DOCUMENTS)["results"]
    assert [result["index"] for result in results] == [1, 2, 0]
    assert results[0].keys() == {"index", "relevance_score"}
    objects = [{"text": text} for text in DOCUMENTS]
    best = ranker.post("/v2/rerank", query=QUERY, documents=objects, top_n=1, return_documents=True)["results"]
    assert best == [results[0] | {"document": objects[1]}]


def scores(ranker, *documents, **options):
    results = ranker.post(PATH, query=QUERY, documents=documents, **options)["results"]
    return [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]


def test_a_long_document_gets_the_score_of_its_best_chunk(ranker):
    long = ONE_CHUNK + DOCUMENTS[1]
    first, second = scores(ranker, ONE_CHUNK, DOCUMENTS[1])
    assert first < 0 < second
    assert scores(ranker, long, DOCUMENTS[0], truncate=False)[0] == pytest.approx(second, abs=1e-4)
    assert scores(ranker, long, max_chunks_per_doc=1) == pytest.approx([first], abs=1e-4)


def test_a_document_past_its_limit_is_cut_with_a_notice_or_refused(ranker, monkeypatch, caplog):
    monkeypatch.setattr(rerank, "MAX_CHUNKS", 3)
    ask = {"query": QUERY, "documents": [DOCUMENTS[1], ONE_CHUNK + "secret secret"]}
    assert ranker.post(PATH, 400, **ask, truncate=False)["error"]["param"] == "documents[1]"
    assert ranker.post(PATH, 400, **ask, max_chunks_per_doc=2)["error"]["param"] == "max_chunks_per_doc"
    with caplog.at_level("INFO", "warmlm"):
        reply = ranker.post(PATH, **ask)
    assert [result.get("truncated") for result in reply["results"]] == [None, True]
    assert reply["truncated"]["tokens"] == 2
    assert f"cut: documents[1] lost its last 2 tokens; model '{MODEL}'" in caplog.messages
    assert ranker.post(PATH, **ask, max_tokens_per_doc=4)["usage"]["total_tokens"] == 2 * (7 + 4 + 3)


def test_a_long_query_is_tokenised_once_for_all_the_documents(ranker, monkeypatch):
    lengths = []
    encode = Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    results = ranker.post(PATH, query="why " * 600, documents=DOCUMENTS, truncate=True)["results"]
    assert all(result["truncated"] for result in results)
    assert lengths.count(2400) == 1


def test_a_query_that_is_far_too_long_is_refused_or_cut(ranker):
    ask = {"query": "why " * 10**5, "documents": DOCUMENTS[:1]}
    assert ranker.post(PATH, 400, **ask, truncate=False)["error"]["param"] == "query"
    assert ranker.post(PATH, **ask)["usage"]["total_tokens"] == 512


def test_a_client_that_leaves_ends_the_tokenising_of_its_documents(ranker, monkeypatch):
    documents_read = []
    stop_if_abandoned = Fields.stop_if_abandoned
    stopped = threading.Event()

    def slowly(fields):
        documents_read.append(None)
        time.sleep(0.02)
        try:
            stop_if_abandoned(fields)
        except RequestError:
            stopped.set()
            raise

    monkeypatch.setattr(Fields, "stop_if_abandoned", slowly)
    body = json.dumps({"query": QUERY, "documents": ["a"] * 2048})
    with ranker.connect() as link:
        link.sendall(f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: documents_read)
    assert stopped.wait(30) and len(documents_read) < 2048


def test_the_querys_tokens_times_the_documents_have_a_limit(ranker, monkeypatch):
    monkeypatch.setattr(rerank, "MAX_QUERY_TOKENS", 14)
    assert len(ranker.post(PATH, query=QUERY, documents=DOCUMENTS[:2])["results"]) == 2
    error = ranker.post(PATH, 400, query=QUERY, documents=DOCUMENTS)["error"]
    assert error["param"] == "query" and "7 tokens" in error["message"] and "3 documents" in error["message"]
    assert ranker.post(PATH, 400, query=QUERY, documents=[ONE_CHUNK * 3])["error"]["param"] == "query"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"query": None}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": "a"}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": ["a", 1]}, "documents[1]"),
        ({"documents": [{"title": "a"}]}, "documents[0].text"),
        ({"max_chunks_per_doc": 0}, "max_chunks_per_doc"),
        ({"max_tokens_per_doc": 0}, "max_tokens_per_doc"),
        ({"top_n": 0}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
    ],
)
def test_bad_input_names_its_parameter(ranker, body, param):
    assert ranker.post(PATH, 400, **{"query": "a", "documents": ["b"], **body})["error"]["param"] == param


def test_each_kind_of_model_refuses_the_others_job(ranker, client):
    assert "--rerank-model" in client.post(PATH, 400, query="a", documents=["b"])["error"]["message"]
    assert "ranks documents" in ranker.chat(400)["error"]["message"]
    assert ranker.get("/v1/models")["data"][0]["capabilities"] == ["rerank"]
