"""The command that a user runs, with a real model, through the real client."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.engines import BACKENDS, needs_kernels
from support.servers import REAL_MODEL, as_process, user, wait_until
from support.templates import FORECAST

NOTES = {"role": "system", "content": " ".join(f"Shelf {index} holds {index * 7 % 31} jars." for index in range(20))}


@pytest.fixture(scope="module")
def real():
    with as_process(REAL_MODEL, "--device", "cpu" if len(BACKENDS) > 1 else "auto") as client:
        yield client


def ask(client, messages, **options):
    return client.openai.chat.completions.create(
        model="any", messages=messages, **{"temperature": 0, "max_tokens": 16, **options}
    )


def test_it_answers_streamed_and_not(real):
    question = [user("What is the capital of France?")]
    text = ask(real, question).choices[0].message.content
    assert "Paris" in text and text == "".join(
        chunk.choices[0].delta.content or "" for chunk in ask(real, question, stream=True)
    )
    assert (
        real.openai.completions.create(model="any", prompt="One, two, three,", max_tokens=1, temperature=0)
        .choices[0]
        .text
        == " four"
    )
    assert (
        real.anthropic.messages.create(model="any", messages=question, max_tokens=16, extra_body={"temperature": 0})
        .content[0]
        .text
        == text
    )
    assert "France" not in real.log() and REAL_MODEL in real.log()


@needs_kernels
def test_it_runs_on_our_kernels_and_a_batch_changes_no_bit(real):
    def story(seed):
        choice = ask(real, [user("Invent a story.")], temperature=1.2, seed=seed, logprobs=True).choices[0]
        return [(each.token, each.logprob) for each in choice.logprobs.content]

    alone = [story(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(story, range(4))) == alone
    assert (real.get("/health")["kernels"], len(set(map(tuple, alone)))) == (BACKENDS[0], 4)


def test_two_chats_that_share_a_system_prompt_share_nothing_else(real):
    question = user("What is the code word?")
    told = ask(real, [NOTES, user("The code word is ZEBRA. " + question["content"])])
    other = ask(real, [NOTES, question])
    assert (
        "ZEBRA" in told.choices[0].message.content.upper() and "ZEBRA" not in other.choices[0].message.content.upper()
    )
    assert other.usage.prompt_tokens_details.cached_tokens > 150


def test_a_schema_is_enforced(real):
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": FORECAST}}
    jsonschema.validate(
        json.loads(ask(real, [user("Plan a trip.")], response_format=form, max_tokens=60).choices[0].message.content),
        FORECAST,
    )


def test_ctrl_c_flushes_and_the_next_start_resumes_from_disk_with_no_network(tmp_path):
    arguments, history = (
        (REAL_MODEL, "--quantize", "8", "--quantize-effort", "none", "--cache-dir", tmp_path),
        [NOTES, user("Which shelf is first?")],
    )
    with as_process(*arguments) as client:
        first = ask(client, history)
        client.process.send_signal(signal.SIGINT)
        assert client.process.wait(30) == 0 and "Traceback" not in client.log()
    with as_process(*arguments, HF_ENDPOINT="http://127.0.0.1:9") as client:
        cached = ask(
            client, [*history, first.choices[0].message, user("And then?")]
        ).usage.prompt_tokens_details.cached_tokens
        assert cached >= first.usage.total_tokens - 2 and f"0 from memory, {cached} from disk" in client.log()


def test_kill_9_in_mid_write_costs_at_most_a_miss(tiny, tmp_path):
    def complete(client, first):
        return client.post("/v1/completions", prompt=[first, *range(256)] * 8, max_tokens=4, temperature=0, logprobs=0)[
            "choices"
        ]

    with as_process(tiny(), "--cache-disk", "0") as client:
        expected = [complete(client, first) for first in range(6)]
    with as_process(tiny(), "--cache-dir", tmp_path) as client, ThreadPoolExecutor(4) as pool:
        for first in range(6):
            pool.submit(complete, client, first)
        wait_until(lambda: len(list(tmp_path.glob("kv*/*"))) > 10)
        time.sleep(0.01)
        client.process.kill()
    with as_process(tiny(), "--cache-dir", tmp_path) as client:
        again = [complete(client, first) for first in range(6)]
        assert [each[0]["text"] for each in again] == [each[0]["text"] for each in expected]
        assert any(f"{count} from disk" in client.log() for count in range(200, 2057))
