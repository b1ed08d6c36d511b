import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.engines import BACKENDS
from support.servers import in_process, wait_until
from tokenizers import Tokenizer

from warmlm.errors import StartupError
from warmlm.models.store.resolver import open_checkpoint

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sleeps on the sofa.", "", "The kitten naps on a couch.", "Größe 東京 🙂", "Interest rates rose again."]


@pytest.fixture(scope="module")
def client(tiny):
    with in_process(tiny(), embedding_model=MODEL) as client:
        yield client


def vectors(client, texts, **more):
    return np.array([each["embedding"] for each in client.post("/v1/embeddings", input=texts, **more)["data"]])


def reference_rows(text):
    """BERT in plain numpy, straight from the checkpoint's names."""
    folder = open_checkpoint(MODEL).path
    weights, encoding = (
        load_file(folder / "model.safetensors"),
        Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text),
    )
    tokens = encoding.ids[: sum(encoding.attention_mask)]

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    words, places, kinds = (
        weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    x = norm(words[tokens] + places[: len(tokens)] + kinds[0], "embeddings")
    for at in (f"encoder.layer.{index}." for index in range(6)):
        q, k, v = (dense(x, f"{at}attention.self.{name}").reshape(-1, 12, 32) for name in ("query", "key", "value"))
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k, dtype=float) / 32**0.5)
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v).reshape(-1, 384)
        x = norm(x + dense(mixed, at + "attention.output.dense"), at + "attention.output")
        inner = dense(x, at + "intermediate.dense")
        x = norm(
            x + dense(inner * (1 + np.vectorize(math.erf)(inner / 2**0.5)) / 2, at + "output.dense"), at + "output"
        )
    return x


def test_vectors_are_the_references_and_do_not_depend_on_their_batch(client):
    together = vectors(client, TEXTS)
    for text, vector in zip(TEXTS, together, strict=True):
        mean = reference_rows(text).mean(0)
        assert vector == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)
        assert vector == pytest.approx(vectors(client, text)[0], abs=0 if BACKENDS[0] != "stock" else 1e-6)
    assert together[0] @ together[2] > 0.6 > 0.2 > together[0] @ together[4]


def test_the_openai_client_gets_base64_usage_and_fewer_dimensions(client):
    reply = client.openai.embeddings.create(model="any", input=TEXTS[:2])
    assert [each.embedding for each in reply.data] == vectors(client, TEXTS[:2], encoding_format="float").tolist()
    assert (reply.model, reply.usage.prompt_tokens, [each.index for each in reply.data]) == (MODEL, 11, [0, 1])
    start = np.array(reply.data[0].embedding[:64])
    assert vectors(client, TEXTS[0], dimensions=64)[0] == pytest.approx(start / np.linalg.norm(start), abs=1e-6)
    listed = [(each["capabilities"][0], each["max_model_len"]) for each in client.get("/v1/models")["data"]]
    assert listed == [("chat", 4096), ("embeddings", 256)]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": ["fine", "word " * 255]}, "input[1]", "257 tokens > 256 maximum"),
        ({"input": ["fine", "fine", "word " * 10**6]}, "input[2]", "too long"),
        ({"input": ["fine", None]}, "input[1]", "a string"),
        ({"input": [[9906, 11, 1917, 13]]}, "input[0]", "check_embedding_ctx_length"),
        ({"input": []}, "input", "a list of strings"),
        ({"input": ["a"] * 2049}, "input", "2048"),
        ({"input": "a", "dimensions": 385}, "dimensions", "384"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
    ],
)
def test_bad_input_is_refused_by_its_name(client, body, param, words):
    error = client.post("/v1/embeddings", 400, **body)["error"]
    assert error["param"] == param and words in error["message"]


def test_a_large_batch_holds_up_neither_a_chat_nor_a_query_and_can_be_left(client):
    body = json.dumps({"input": ["word " * 250] * 2048}).encode()
    before = client.get("/metrics")["requests"]["cancelled"]
    with client.connect() as sock, ThreadPoolExecutor() as pool:
        sock.sendall(
            b"POST /embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        wait_until(lambda: client.get("/metrics")["queue"]["waiting"])
        query = pool.submit(vectors, client, "A query")
        assert client.chat(max_tokens=50, ignore_eos=True)["usage"]["completion_tokens"] == 50
        assert query.result().shape == (1, 384)
        assert client.get("/metrics")["queue"]["waiting"] == 1
    wait_until(lambda: client.get("/metrics")["requests"]["cancelled"] > before, 5)


def test_a_chat_model_alone_says_how_to_get_embeddings(tiny):
    with in_process(tiny()) as client:
        assert "--embedding-model" in client.post("/v1/embeddings", 400, input="a")["error"]["message"]


def test_alone_it_pools_as_its_files_say_refuses_chat_and_comes_back_from_idling(tmp_path):
    folder = shutil.copytree(open_checkpoint(MODEL).path, tmp_path / "mine")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_max_tokens": true}')
    with in_process(folder, idle_unload=0.05) as client:
        wait_until(lambda: not client.get("/health")["model_loaded"])
        rows = reference_rows(TEXTS[0])
        assert vectors(client, TEXTS[0])[0] == pytest.approx([*rows[0], *rows.max(0)], abs=1e-4)
        assert "makes embeddings" in client.chat(400)["error"]["message"]
        assert [each["capabilities"] for each in client.get("/v1/models")["data"]] == [["embeddings"]]
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(StartupError, match="Dense"), in_process(folder):
        pass


@pytest.mark.parametrize("ids", [[9906, 1917], [[9906, 1917]], [[101, 7592, 102]], ["Hello", [7592]]])
def test_token_ids_are_refused_since_they_may_be_another_tokenizers(client, ids):
    assert "check_embedding_ctx_length=False" in client.post("/v1/embeddings", 400, input=ids)["error"]["message"]


def test_a_long_input_is_cut_on_request_and_the_reply_says_which(client):
    texts = ["fine", "word " * 400]
    assert "--truncate" in client.post("/v1/embeddings", 400, input=texts)["error"]["message"]
    reply = client.post("/v1/embeddings", input=texts, truncate=True)
    assert [entry.get("truncated") for entry in reply["data"]] == [None, True]
    assert reply["truncated"]["tokens"] == 402 - 256
    assert reply["data"][1]["embedding"] == pytest.approx(vectors(client, "word " * 254)[0], abs=1e-6)


def test_the_log_has_each_cut_and_each_replys_model_but_no_text(client, caplog):
    with caplog.at_level("INFO", "warmlm"):
        client.post("/api/embed", input=["secret", "secret " * 260])
        client.chat(max_tokens=1)
    cut, embedded, replied = (line for line in caplog.messages if line.startswith(("cut:", "done:")))
    assert cut == f"cut: input[1] lost its last 6 tokens; model '{MODEL}'"
    assert embedded.endswith(f"; model '{MODEL}'") and replied.endswith(f"; model '{client.served.name}'")
    assert "secret" not in caplog.text
