import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import BACKENDS
from support.masked import MASK, reference_logits, write_llada
from support.servers import CHAT, as_process, in_process, joined, user, wait_until

from warmlm.errors import StartupError
from warmlm.inference.engines.diffusion.model import MaskedModel
from warmlm.inference.engines.diffusion.schedule import cut_blocks, places_to_fill

PROMPT = [40, 41, 42, 43, 44, 45, 46]


@given(st.integers(0, 300), st.integers(1, 70), st.none() | st.integers(1, 400))
def test_any_lengths_are_cut_into_blocks_that_use_the_steps_asked_for(length, block_length, steps):
    blocks = cut_blocks(length, block_length, steps)
    assert [place for block in blocks for place in block.places] == list(range(length))
    assert all(1 <= block.steps <= len(block.places) <= block_length for block in blocks)
    assert sum(block.steps for block in blocks) == max(len(blocks), min(steps or length, length))


@given(st.lists(st.floats(0, 1), min_size=1), st.integers(1, 50), st.none() | st.floats(0, 1))
def test_the_surest_masks_are_filled_first_and_the_last_step_fills_all(confidences, steps, threshold):
    left = dict(enumerate(confidences))
    for steps_left in range(steps, 0, -1):
        filled = [left.pop(place) for place in places_to_fill(left, steps_left, threshold)]
        assert all(rest <= min(filled) and (threshold is None or rest < threshold) for rest in left.values())
    assert not left


@pytest.fixture(scope="module")
def llada(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llada")
    return folder, *write_llada(folder)


@pytest.fixture(scope="module")
def client(llada):
    with in_process(llada[0]) as client:
        yield client


def reference_reply(config, weights, length, block_length, each_step, cached=False, threshold=2):
    """Each token's log-probability when it was filled in."""
    canvas, scores = np.array(PROMPT + [MASK] * length), {}
    for start in range(len(PROMPT), len(canvas), block_length):
        block, frozen = slice(start, start + block_length), None
        while masks := [place for place in range(len(canvas))[block] if canvas[place] == MASK]:
            logits, kept = reference_logits(config, weights, canvas, frozen, block)
            frozen, logits[:, MASK] = frozen or (kept if cached else None), -np.inf
            best = logits.max(-1) - np.log(np.exp(logits).sum(-1))
            for rank, place in enumerate(sorted(masks, key=lambda place: -best[place])):
                if rank < each_step or np.exp(best[place]) >= threshold:
                    canvas[place], scores[place] = logits[place].argmax(), best[place]
    return [scores[place] for place in sorted(scores)]


def complete(client, status=200, **body):
    return client.post("/completions", status, **{"prompt": PROMPT, "max_tokens": 12, "ignore_eos": True, **body})


@pytest.mark.parametrize("kernels", BACKENDS)
def test_it_fills_masks_as_a_plain_implementation_does(llada, kernels, monkeypatch):
    monkeypatch.setenv("WARMLM_KERNELS", kernels)
    seen = []
    with in_process(llada[0]) as client:
        for options, reference in (
            ({"block_length": 5}, (5, 1)),
            ({"block_length": 6, "steps": 4}, (6, 3)),
            ({"block_length": 5, "block_cache": True}, (5, 1, True)),
            ({"block_length": 12, "threshold": 0.1}, (12, 1, False, 0.1)),
        ):
            seen.append(complete(client, logprobs=0, **options)["choices"][0]["logprobs"]["token_logprobs"])
            assert seen[-1] == pytest.approx(reference_reply(*llada[1:], 12, *reference), abs=1e-3)
    assert len({tuple(each) for each in seen}) == 4


def test_prompt_lists_n_and_seeds(client):
    def texts(seed, **more):
        reply = complete(client, prompt=["ab", "xyz"], n=2, temperature=1, seed=seed, **more)
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 48)
        return [choice["text"] for choice in reply["choices"]]

    assert texts(1) == texts(1) != texts(2)
    assert len(set(texts(1))) == 4
    assert texts(1, remasking="random") == texts(1, remasking="random") != texts(1)


def test_a_stop_or_an_eos_ends_it_and_only_the_tokens_up_to_there_count(client):
    a, eos = client.served.prompter.vocabulary.encode("a<|im_end|>")
    stopped = complete(client, logit_bias={a: 100}, stop="aaa")
    assert (stopped["choices"][0]["finish_reason"], stopped["usage"]["completion_tokens"]) == ("stop", 3)
    ended = complete(client, logit_bias={eos: 100}, ignore_eos=False)
    assert (ended["choices"][0]["text"], ended["usage"]["completion_tokens"]) == ("", 1)


def test_a_block_is_sent_while_the_next_is_unfinished_and_leaving_stops_the_work(client):
    (a,) = client.served.prompter.vocabulary.encode("a")
    with client.opened(max_tokens=900, block_length=4, logit_bias={a: 100}) as chunks:
        assert joined(next(chunks) for _ in range(5)) == "aaaa"
        assert client.get("/metrics")["queue"]["running"] == 1
    wait_until(lambda: client.get("/metrics")["requests"]["cancelled"], 5)


def test_every_dialect_gets_the_same_reply(client):
    ask = {"messages": [user("Hi")], "max_tokens": 9, "block_length": 4, "steps": 5}
    text = client.post(CHAT, **ask)["choices"][0]["message"]["content"]
    assert text and text == joined(client.chunks(**ask)) == client.post("/v1/messages", **ask)["content"][0]["text"]
    reply = client.post("/v1/responses", input="Hi", max_output_tokens=9, block_length=4, steps=5)
    assert reply["output"][0]["content"][0]["text"] == text
    assert client.get("/health")["mode"] == "diffusion"
    assert client.get("/v1/models")["data"][0]["capabilities"] == ["chat", "completions", "tools", "diffusion"]


def test_what_needs_an_order_is_refused(client):
    assert client.chat(400, response_format={"type": "json_object"})["error"]["param"] == "response_format"
    for options, param in (
        ({"echo": True, "logprobs": 1}, "echo"),
        ({"cfg_scale": 1}, "cfg_scale"),
        ({"steps": 0}, "steps"),
    ):
        assert complete(client, 400, **options)["error"]["param"] == param


def test_a_failed_pass_fails_one_request(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(MaskedModel, "logits", None)
        complete(client, 500)
    complete(client)


def test_quantised_it_loads_again_from_what_was_kept(llada, tmp_path):
    replies = []
    for _ in range(2):
        with in_process(llada[0], quantize=8, cache_dir=tmp_path) as client:
            replies.append(complete(client)["choices"])
    assert replies[0] == replies[1] and list(tmp_path.glob("quantized/*/model.safetensors"))


def test_a_variant_that_we_lack_is_refused_by_name(tmp_path):
    write_llada(tmp_path, alibi=True)
    with pytest.raises(StartupError, match="alibi"), in_process(tmp_path):
        pass


def test_a_trained_masked_model_through_the_command():
    with as_process("FacebookAI/roberta-base") as client:
        for cached in (False, True):
            reply = client.post("/completions", prompt="The capital of France is", max_tokens=2, block_cache=cached)
            assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (" Paris.", 7)
        longest = json.loads(client.send("POST", "/completions", {"prompt": " a" * 509, "max_tokens": 99}).data)
        assert longest["usage"]["total_tokens"] == 512
