"""Real worker processes on loopback. The root is in this process, and its rank is another."""

import json
import os
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support.engines import BACKENDS, needs_kernels
from support.servers import in_process, user, wait_until, warmlm, worker

from warmlm.errors import StartupError
from warmlm.inference.distributed import group, handshake
from warmlm.inference.distributed.link import Link, LinkError

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4, "head_dim": 64}
ENDLESS = {"max_tokens": 4000, "n": 64, "ignore_eos": True, "temperature": 1}


def session(client):
    """Batches, drafts, a grammar, a prompt's scores and a second turn. Gives texts, scores and cache hits."""
    asks = [
        {"messages": [user("abc " * 40)], "logit_bias": {"64": 5, "65": 5}},
        {"messages": [user("Hi")], "n": 2, "temperature": 1, "seed": 1},
        {
            "messages": [user("Yes?")],
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}},
        },
    ]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda ask: client.chat(max_tokens=24, logprobs=True, **ask), asks))
    turns = [*asks[0]["messages"], replies[0]["choices"][0]["message"], user("More")]
    replies.append(client.chat(messages=turns, max_tokens=4, logprobs=True))
    choices = [choice for reply in replies for choice in reply["choices"]]
    scores = client.post("/completions", prompt="Score this", echo=True, logprobs=0, max_tokens=0)["choices"][0]
    values = [each["logprob"] for choice in choices for each in choice["logprobs"]["content"]]
    hits = replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [choice["message"]["content"] for choice in choices], values + scores["logprobs"]["token_logprobs"][1:], hits


@pytest.fixture(scope="module")
def shared():
    """One worker takes root after root."""
    with worker() as process:
        yield process


@pytest.mark.parametrize(
    ("name", "config", "options", "machines", "kernels", "tolerance"),
    [
        ("llama", WIDE | {"attention_bias": True}, {}, 4, BACKENDS[0], 2e-3),
        (
            "llama",
            WIDE,
            {"quantize": 4, "quantize_effort": "none"},
            2,
            BACKENDS[0],
            0.03,
        ),  # a last bit may round an activation otherwise
        ("gpt_oss", {}, {}, 2, BACKENDS[0], 2e-3),
        ("qwen3_next", {"num_hidden_layers": 3}, {}, 2, BACKENDS[0], 2e-3),
        ("qwen3", {}, {}, 2, "stock", 2e-3),
    ],
    ids=["four", "quantised", "experts and windows", "by layers", "stock"],
)
def test_a_group_says_what_one_process_does(
    tiny, shared, monkeypatch, name, config, options, machines, kernels, tolerance
):
    monkeypatch.setenv("WARMLM_KERNELS", kernels)
    with in_process(tiny(name, **config), **options) as client:
        texts, values, hits = session(client)
    with ExitStack() as stack:
        others = [shared] * (kernels == BACKENDS[0])
        others += [stack.enter_context(worker()) for _ in range(machines - 1 - len(others))]
        addresses = tuple(each.address for each in others)
        client = stack.enter_context(in_process(tiny(name, **config), workers=addresses, threads=1, **options))
        assert session(client) == (texts, pytest.approx(values, abs=tolerance), hits) and hits > 100


def cpu_ticks(pid):
    """With its children."""
    children = [each for file in Path(f"/proc/{pid}/task").glob("*/children") for each in file.read_text().split()]
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) + sum(map(cpu_ticks, children))


@needs_kernels
def test_a_worker_that_dies_or_hangs_is_named_and_the_group_forms_again(tiny, monkeypatch):
    monkeypatch.setattr(group, "PING_SECONDS", 0.8)

    def lose(fault, words):
        with client.opened(**ENDLESS) as chunks:
            wait_until(lambda: next(chunks)["choices"][0]["delta"].get("content"))
            fault()
            message = list(chunks)[-1]["error"]["message"]
        assert first.address in message and words in message
        health = client.send("GET", "/health")
        assert (health.status, json.loads(health.data)["worker"]) == (503, first.address)
        assert first.address in client.chat(503)["error"]["message"]

    def recovers():
        wait_until(lambda: client.send("GET", "/health").status == 200)
        assert client.chat(max_tokens=8)["choices"] == before

    with worker() as first, in_process(tiny(), workers=(first.address,), threads=1) as client:
        before, ticks = client.chat(max_tokens=8)["choices"], cpu_ticks(first.pid)
        time.sleep(1)
        assert cpu_ticks(first.pid) - ticks < 10
        with pytest.raises(StartupError, match="serving another root"), in_process(tiny(), workers=(first.address,)):
            pass
        lose(lambda: os.kill(first.pid, signal.SIGSTOP), "no answer")
        os.kill(first.pid, signal.SIGCONT)
        recovers()
        lose(first.kill, "closed")
        with worker(port=first.address.partition(":")[2]):
            recovers()


def refusal(model, *workers, **options):
    with pytest.raises(StartupError) as caught, in_process(model, workers=workers, **options):
        pass
    return str(caught.value)


def test_what_cannot_work_is_refused_at_start(tiny, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        absent = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"{absent} can't be reached" in refusal(tiny(), absent)
        assert "counts that would work are 1, 2, 4." in refusal(tiny(**WIDE), absent, absent)
        assert "counts that would work are 1." in refusal(tiny(), absent, quantize=4)
        assert "can't split gemma2" in refusal(tiny("gemma2"), absent)
        for options in ({"adapter": tmp_path}, {"draft": str(tiny())}, {"cache_disk": 2**20}):
            assert f"--{next(iter(options)).replace('_', '-')}" in refusal(tiny(), absent, **options)
    assert "needs --api-key" in warmlm("worker", "--host", "0.0.0.0", "--port", 0).stderr
    assert "unrecognized arguments: --quantize" in warmlm("worker", "--quantize", 4).stderr  # that is the root's
    assert "expected HOST:PORT" in warmlm("serve", "--workers", "127.0.0.1").stderr


def test_a_worker_checks_the_key_the_version_and_the_weights(tiny, monkeypatch):
    with worker("--api-key", "sesame", "--model", tiny(seed=1)) as keyed:
        host, _, port = keyed.address.partition(":")
        for junk in (b"POST / HTTP/1.1\r\n\r\n", b"[]\n", b'{"proof": 5}\n', b"x" * 5000):
            with socket.create_connection((host, port), 5) as sock, suppress(ConnectionError):
                sock.sendall(junk)
                assert b"proof" not in b"".join(iter(lambda: sock.recv(4096), b""))
        assert "needs its key" in refusal(tiny(), keyed.address)
        assert "another --api-key" in refusal(tiny(), keyed.address, api_key="wrong")
        assert "other weights" in refusal(tiny(), keyed.address, api_key="sesame")
        monkeypatch.setattr(handshake, "VERSION", "0.0.1")
        assert "install the same" in refusal(tiny(), keyed.address, api_key="sesame")
    assert keyed.returncode == 0


@pytest.mark.parametrize("impostor", [False, True])
def test_the_key_is_never_sent_and_a_worker_must_prove_it_too(monkeypatch, impostor):
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda link, message: (sent.append(message), send(link, message)))
    ours, theirs = map(Link, socket.socketpair())

    def answer():
        welcome = handshake.greet_root(theirs, "sesame")
        theirs.send({"proof": sent[1]["proof"]} if impostor else welcome)

    threading.Thread(target=answer).start()
    with ours.sock, theirs.sock, pytest.raises(LinkError, match="could not prove") if impostor else ExitStack():
        handshake.greet_worker(ours, "sesame")
    assert len(sent) == 3 and "sesame" not in repr(sent)


def test_a_worker_runs_no_remote_code_on_the_roots_word(tiny, shared, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "custom")
    (folder / "own.py").write_text("from mlx_lm.models.llama import Model, ModelArgs")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}))
    message = refusal(folder, shared.address, trust_remote_code=True)
    assert shared.address in message and "--trust-remote-code" in message
