"""An outside engine behind --sock."""

import json
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.servers import REAL_MODEL, in_process, joined, user, wait_until


@pytest.fixture(scope="module")
def front(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("sock") / "s"
    with in_process(tiny(), sock=path, request_timeout=1) as client:
        client.path = path
        yield client


@contextmanager
def engine(path, answer, delay=0):
    asked = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if line := self.rfile.readline():
                asked.append(json.loads(line))
                time.sleep(delay)
                with suppress(OSError):
                    self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode() + b"\n")

    with socketserver.UnixStreamServer(str(path), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield asked
        finally:
            server.shutdown()
            path.unlink()


def saying(front, text, delay=0):
    answer = {"output": front.served.prompter.vocabulary.encode(text), "prefill_tps": 9, "decode_tps": 2.5}
    return engine(front.path, answer, delay)


def test_every_dialect_is_served_and_stop_strings_apply(front):
    with saying(front, "one two<|im_end|>") as asked:
        assert joined(front.chunks(stop=" t", seed=1, top_p=0.5, max_tokens=9000)) == "one"
        assert front.openai.responses.create(model="m", input="Hi").output_text == "one two"
        assert (
            front.anthropic.messages.create(model="m", max_tokens=3, messages=[user("Hi")]).stop_reason == "max_tokens"
        )
    assert [each["max_tokens"] for each in asked] == [512, 512, 3]


def test_completions_are_as_the_protocols_clients_expect(front):
    with saying(front, "xy", delay=0.02) as asked:
        reply = front.post("/v1/completions", prompt="Hi", system="Help.")
    assert (asked[0]["tokens"], asked[0]["max_tokens"]) == (
        front.post("/tokenize", messages=[{"role": "system", "content": "Help."}, user("Hi")])["tokens"],
        50,
    )
    assert (reply["text"], reply["choices"][0]["text"], len(reply["output_tokens"]), reply["gen_tokens"]) == (
        "xy",
        "xy",
        2,
        2,
    )
    assert (reply["prompt_tokens"], reply["prefill_tps"], reply["decode_tps"]) == (len(asked[0]["tokens"]), 9, 2.5)
    assert reply["elapsed_s"] >= 0.02


@pytest.mark.parametrize("stream", [False, True])
def test_faults_have_their_status_and_service_resumes(front, stream):
    health = front.get("/health")
    assert (health["status"], health["socket"], health["mode"]) == ("no_backend", str(front.path), "socket")
    front.chat(503, stream=stream)
    for rubbish in (b"", b"\xff\n", b"[1]\n", {"output": [10**9]}, {"output": "x"}, b"x" * 2**21):
        with engine(front.path, rubbish):
            front.chat(502, stream=stream)
    with engine(front.path, {"output": []}, delay=1.3):
        front.chat(504, stream=stream)
    with saying(front, "ok"):
        assert (front.get("/health")["status"], joined(front.chunks())) == ("ok", "ok")


@pytest.mark.parametrize(
    "body",
    [
        {"temperature": 0.7},
        {"logit_bias": {"1": 1}},
        {"logprobs": True},
        {"presence_penalty": 1},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_what_the_protocol_cannot_carry_is_refused(front, body):
    assert front.chat(400, **body)["error"]["param"] in body


def test_the_example_engine_with_a_real_model(tmp_path):
    example, path = Path(__file__).parents[2] / "examples/engine.py", tmp_path / "s"
    with (
        subprocess.Popen([sys.executable, example, REAL_MODEL, path]) as process,
        in_process(REAL_MODEL, sock=path) as client,
    ):
        try:
            wait_until(lambda: client.get("/health")["status"] == "ok", 300)
            reply = client.post(
                "/v1/completions", prompt=client.post("/tokenize", prompt="One, two, three,")["tokens"], max_tokens=1
            )
        finally:
            process.kill()
    assert reply["text"] == " four"
