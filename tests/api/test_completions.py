import pytest

PATH = "/v1/completions"
OPTIONS = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}


def test_strings_ids_and_lists_of_either_give_the_same_replies(client):
    prompts = ["one", "two three"]
    ids = [client.post("/tokenize", prompt=prompt)["tokens"] for prompt in prompts]
    alone = [client.post(PATH, prompt=prompt, **OPTIONS)["choices"][0]["text"] for prompt in (prompts[0], ids[1])]
    for given in (prompts, ids):
        reply = client.openai.completions.create(
            model="m", prompt=given, n=2, max_tokens=5, temperature=0, extra_body={"ignore_eos": True}
        )
        assert [(choice.index, choice.text) for choice in reply.choices] == list(
            enumerate([alone[0]] * 2 + [alone[1]] * 2)
        )
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, ids)), 20)


@pytest.mark.parametrize("logprobs", [None, 1])
def test_echo_streamed_or_not(client, script, logprobs):
    script.say(client.served, " b")
    body = {"prompt": "a", "echo": True, "logprobs": logprobs}
    streamed = "".join(chunk["choices"][0]["text"] for chunk in client.events(PATH, **body)[:-1])
    assert client.post(PATH, **body)["choices"][0]["text"] == streamed == "a b"


def test_a_prompt_is_scored_as_it_was_generated(client):
    letters = {str(token): 100 for token in client.post("/tokenize", prompt="xyz")["tokens"]}
    start = "q" * 100
    written = client.post(PATH, prompt=start, logprobs=2, logit_bias=letters, **OPTIONS)["choices"][0]
    reply = client.post(PATH, prompt=start + written["text"], logprobs=2, echo=True, max_tokens=0)
    scored = reply["choices"][0]["logprobs"]
    assert scored["token_logprobs"][100:] == pytest.approx(written["logprobs"]["token_logprobs"], abs=1e-4)
    assert (scored["token_logprobs"][0], scored["text_offset"], reply["usage"]["completion_tokens"]) == (
        None,
        list(range(105)),
        0,
    )


def test_an_empty_prompt_starts_a_document(client):
    assert client.post(PATH, prompt="", **OPTIONS)["usage"]["prompt_tokens"] == 1


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": []},
        {"prompt": [[]]},
        {"prompt": [10**6]},
        {"prompt": [True]},
        {"prompt": None},
        {"suffix": "x"},
        {"best_of": 2},
    ],
)
def test_what_cannot_be_honoured_is_refused(client, body):
    assert client.post(PATH, 400, **{"prompt": "a", **body})["error"]["param"] in body
