import json
import socket
import time
from functools import partial

import pytest
from openai import BadRequestError
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support.servers import CHAT, in_process, joined, user, wait_until

from warmlm.api.pipeline import service
from warmlm.inference import job_queue
from warmlm.inference.engines.decode.cost_model import CostModel


def content(reply):
    return reply["choices"][0]["message"]["content"]


def prompt_of(client, *messages):
    return client.post("/detokenize", tokens=client.post("/tokenize", messages=messages)["tokens"])["text"]


def open_request(client, **body):
    data = json.dumps({"messages": [user("Hi")], **body}).encode()
    sock = socket.create_connection(client.address)
    sock.sendall(
        b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (CHAT.encode(), len(data), data)
    )
    return sock


def test_a_prediction_is_drafted_and_changes_no_answer(client, script, monkeypatch):
    monkeypatch.setattr(CostModel, "draft_lengths", lambda _, chances, cost: [len(each) for each in chances])
    text = "Sphinx of black quartz, judge my vow."
    script.say(client.served, "</think>", text)
    create = partial(client.openai.chat.completions.create, model="any", messages=[user("Hi")])
    plain = create()
    predicted = create(prediction={"type": "content", "content": [{"type": "text", "text": text}]})
    assert predicted.choices == plain.choices
    assert predicted.timings["accepted"] > plain.timings["accepted"] + 15
    with pytest.raises(BadRequestError, match=r"prediction\.content"):
        create(prediction={"type": "content", "content": 5})


def test_the_text_that_a_schema_forces_is_drafted(client, script, monkeypatch):
    monkeypatch.setattr(CostModel, "draft_lengths", lambda _, chances, cost: [len(each) for each in chances])
    script.say(client.served, "</think>")
    output = {"type": "json_schema", "json_schema": {"name": "vow", "schema": {"const": "Sphinx of black quartz"}}}
    reply = client.post(CHAT, messages=[user("Hi")], response_format=output, max_tokens=80)
    assert json.loads(content(reply)) == "Sphinx of black quartz" and reply["timings"]["accepted"] > 10


def test_a_model_that_is_not_a_string_is_refused(client):
    assert client.chat(400, model=7)["error"]["param"] == "model"


def test_a_reply_and_its_stream_agree_and_fit_the_sdks_types(client, script):
    script.say(client.served, "héllo 🙂")
    reply, chunks = client.chat(logprobs=True, top_logprobs=2, model="../other"), client.chunks()
    parsed = ChatCompletion.model_validate(reply)
    assert (content(reply), joined(chunks), parsed.model) == ("héllo 🙂", "héllo 🙂", client.served.name)
    assert b"".join(bytes(each.bytes) for each in parsed.choices[0].logprobs.content).decode() == "héllo 🙂"
    assert (
        set(reply["timings"])
        == set(chunks[-1]["timings"])
        == {"prefill_tps", "decode_tps", "first_token_ms", "drafted", "accepted"}
    )
    assert len({ChatCompletionChunk.model_validate(chunk).id for chunk in chunks}) == 1
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant" and not any("usage" in chunk for chunk in chunks)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


def test_n_choices_each_finish_once_and_usage_comes_last(client):
    *chunks, last = client.chunks(n=3, max_tokens=4, ignore_eos=True, stream_options={"include_usage": True})
    assert sorted(choice["index"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]) == [
        0,
        1,
        2,
    ]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 12)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"max_tokens": "ten"}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"temperature": True}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_k": 1.5}, "top_k"),
        ({"n": 129}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [None]}, "messages[0]"),
        ({"messages": [{"role": ["user"]}]}, "messages[0].role"),
        ({"messages": [user([{"type": "hologram"}])]}, "messages[0].content[0].type"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"steps": 8}, "steps"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"response_format": {"type": "json_schema"}}, "response_format.schema"),
    ],
)
def test_bad_input_names_its_parameter(client, body, param):
    error = client.chat(400, **{"stream": True, **body})["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error") and param in error["message"]


def test_nulls_unknown_fields_and_half_a_character_are_served(client):
    nulls = dict.fromkeys(
        ["top_p", "seed", "stop", "tools", "n", "stream", "logit_bias", "response_format", "tool_choice"]
    )
    assert (
        client.chat(**nulls, novel=1, typical_p=1, max_tokens=2.0, ignore_eos=True, messages=[user("\ud83d")])["usage"][
            "completion_tokens"
        ]
        == 2
    )


def test_every_text_part_and_every_turn_is_kept(client):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert prompt_of(client, user(parts[:1])) == prompt_of(client, user("one"))
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
    prompt = prompt_of(
        client,
        user(parts),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": parts},
    )
    assert prompt.count("one\n\ntwo") == 2 and '"arguments": {"a": "b"}' in prompt


@pytest.mark.parametrize("cap", [None, 32000])
def test_the_reply_gets_the_room_that_is_left(client, cap):
    reply = client.chat(messages=[user("x" * 4060)], max_tokens=cap, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (4096, "length")


@pytest.mark.parametrize(
    ("size", "message"), [(5000, "5019 tokens > 4095 maximum"), (5_000_000, "tokens > 4095 maximum")]
)
def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_know(client, size, message):
    error = client.chat(400, messages=[user("x" * size)], stream=True)["error"]
    assert (
        error["code"] == "context_length_exceeded"
        and error["message"].startswith("prompt is too long: ")
        and message in error["message"]
    )


def test_defaults_come_from_the_request_then_the_flags_then_the_model(tiny):
    with in_process(tiny(generation={"temperature": 0.3, "top_p": 0.5, "top_k": 7}), top_p=0.6) as own:
        assert own.served.defaults.top_k == 7
        replies = [
            own.post("/v1/responses", input="a", max_output_tokens=1, **body)
            for body in ({}, {"top_p": 0.7, "temperature": 0})
        ]
    assert [(reply["temperature"], reply["top_p"]) for reply in replies] == [(0.3, 0.6), (0, 0.7)]


def test_the_cap_inside_a_think_block_leaves_it_reasoning(thinker, script):
    script.say(thinker.served, "let me see</think>\n\nyes")
    choice = thinker.chat(max_tokens=6)["choices"][0]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"], choice["finish_reason"]) == (
        "let me",
        "",
        "length",
    )
    assert (joined(chunks := thinker.chunks(), "reasoning_content"), joined(chunks)) == ("let me see", "yes")


@pytest.mark.parametrize(
    "off",
    [{"reasoning_effort": "none"}, {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}],
)
def test_thinking_can_be_turned_off(thinker, script, off):
    script.say(thinker.served, "yes")
    assert content(thinker.chat(**off)) == "yes"


def test_a_long_wait_has_heartbeats_that_are_real_chunks(client, script, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_SECONDS", 0.02)
    script.delay = 0.2
    first, beat, *_ = client.chunks(max_tokens=1)
    assert (beat["id"], beat["choices"][0]["delta"], beat["choices"][0]["finish_reason"]) == (first["id"], {}, None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_work_and_others_are_answered_meanwhile(client, script, stream):
    script.delay = 0.02
    with open_request(client, stream=stream, ignore_eos=True):
        wait_until(lambda: len(script.passes) > 2)
        assert client.get("/v1/models")["data"][0]["id"] == client.served.name
    wait_until(lambda: not client.catalog.stats()["running"], 5)
    assert len(script.passes) < 100


def test_a_full_queue_gives_503_with_retry_after(client, monkeypatch):
    monkeypatch.setattr(job_queue, "QUEUE_LIMIT", 0)
    response = client.send("POST", CHAT, {"messages": [user("Hi")], "stream": True})
    assert (response.status, response.headers["Retry-After"]) == (503, "1")


def test_a_fault_fails_one_request_streamed_or_not(client, script):
    script.faults.append(RuntimeError("the user's text"))
    assert "user's text" not in client.chat(500)["error"]["message"]
    script.faults.append(RuntimeError())
    assert client.chunks()[-1]["error"]["type"] == "server_error"
    assert client.chat(max_tokens=1)["usage"]["completion_tokens"] == 1


def test_health_from_loading_to_an_engine_that_breaks_down_and_is_loaded_again(tiny, script):
    with in_process(tiny(), start=False) as own:
        assert (own.send("GET", "/health").status, own.get("/health")) == (503, {"status": "loading"})
        name = own.get("/v1/models")["data"][0]["id"]
        own.catalog.start()
        own.chat(max_tokens=1)
        health = own.get("/health")
        assert health == {
            "status": "ok",
            "model": name,
            "model_loaded": True,
            "mode": "lookup",
            "kernels": health["kernels"],
            "runner": "graph" if health["kernels"] == "stock" else "plan",
        }
        script.faults.append(SystemExit())
        own.chat(503)
        own.chat(max_tokens=1)
        assert own.get("/health") == health


def test_an_idle_server_uses_no_cpu(client):
    client.chat(max_tokens=4)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.05


def test_models_and_routes(client):
    assert client.openai.models.retrieve(client.served.name).id == client.served.name
    assert [
        client.send(*ask).status
        for ask in (("GET", "/v1/models/x/y"), ("HEAD", "/"), ("GET", "/models/"), ("GET", CHAT))
    ] == [404, 200, 200, 405]
    assert client.post("/chat/completions?beta=true", messages=[user("a")], max_tokens=1)["object"] == "chat.completion"
    tokens = client.post("/tokenize", content=" é the")["tokens"]
    assert client.post("/detokenize", tokens=tokens)["content"] == " é the"
    assert client.post("/detokenize", 400, tokens=[-1])["error"]["param"] == "tokens"
