"""The spellings of generation options that the peer servers' clients use."""

import pytest
from support.servers import CHAT, in_process, user

from warmlm.inference.request import Sampling

COMPLETIONS = "/v1/completions"
SHORT = {"max_tokens": 1}


def test_a_seed_of_minus_one_is_a_new_seed_each_time(client):
    def text(seed):
        return client.chat(seed=seed, temperature=2, max_tokens=16, ignore_eos=True)["choices"][0]["message"]["content"]

    assert text(7) == text(7)
    assert text(-1) != text(-1)


@pytest.mark.parametrize(
    ("path", "given", "cap"),
    [
        (CHAT, {"max_tokens": -1}, None),
        (CHAT, {"max_tokens": 0}, None),
        (CHAT, {"max_completion_tokens": -1}, None),
        (CHAT, {"n_predict": 3}, 3),
        (CHAT, {"n_predict": 0}, 0),
        (CHAT, {"max_tokens": 2, "n_predict": 3}, 2),
        (COMPLETIONS, {"max_tokens": -1}, None),
        (COMPLETIONS, {"max_tokens": 0}, 0),
        (COMPLETIONS, {"n_predict": -2}, None),
    ],
)
def test_each_spelling_of_the_cap_on_tokens(client, script, submitted, path, given, cap):
    script.say(client.served, "Ok")
    client.post(path, **({"messages": [user("Hi")]} if path == CHAT else {"prompt": "Hi"}), **given)
    assert submitted[-1].max_tokens == cap


@pytest.mark.parametrize(
    ("given", "penalty", "window"),
    [
        ({"repeat_penalty": 1.3, "repeat_last_n": 64}, 1.3, 64),
        ({"repeat_penalty": 1.3, "repeat_last_n": -1}, 1.3, 0),
        ({"repeat_penalty": 1.3, "repeat_last_n": 0}, 1, 0),
        ({"repetition_penalty": 1.3}, 1.3, 0),
        ({"repetition_penalty": 0}, 1, 0),
    ],
)
def test_each_spelling_of_the_repetition_penalty(client, submitted, given, penalty, window):
    client.chat(**SHORT, **given)
    sampling = submitted[-1].sampling
    assert (sampling.repetition_penalty, sampling.repetition_context_size) == (penalty, window)


@pytest.mark.parametrize("given", [{}, {"temperature": 0.3}, {"top_p": 0.5}, {"top_k": 0}, {"min_p": 0.1}])
def test_each_sampling_option_that_is_left_out_has_the_models_default(client, submitted, given):
    client.chat(**SHORT, **{"temperature": None, **given})
    assert submitted[-1].sampling == Sampling(**{"temperature": 0.8, "top_k": 40, "top_p": 0.9, **given})


def test_a_flag_or_a_file_that_states_one_option_leaves_the_others_their_defaults(tiny):
    with in_process(tiny(generation={"top_k": 7}), temperature=0.3) as own:
        assert own.served.defaults == Sampling(temperature=0.3, top_k=7, top_p=0.9)


def test_verbosity_is_asked_for_in_the_system_prompt(client, submitted):
    system = {"role": "system", "content": "Help."}
    client.chat(**SHORT, messages=[system, user("Hi")], verbosity="low")
    in_chat = submitted.text
    client.post("/v1/responses", instructions="Help.", input="Hi", max_output_tokens=1, text={"verbosity": "low"})
    assert submitted.text == in_chat and "Help.\n\nKeep your answers short." in in_chat
    client.chat(**SHORT, verbosity="medium")
    assert "system" not in submitted.text


def test_tokenize_gives_pieces_as_llama_cpp_and_vllm_do(client):
    ids = client.post("/tokenize", content="é the")["tokens"]
    pieces = client.post("/tokenize", content="é the", with_pieces=True)["tokens"]
    assert pieces == [{"id": token, "piece": piece} for token, piece in zip(ids, [[195], [169], " the"], strict=True)]
    assert client.post("/tokenize", prompt="a the", return_token_strs=True)["token_strs"] == ["a", " the"]


@pytest.mark.parametrize(
    ("options", "penalty", "window"),
    [({}, 1.5, 64), ({"repeat_last_n": 8}, 1.5, 8), ({"repeat_last_n": -1}, 1.5, 0), ({"repeat_last_n": 0}, 0, 0)],
)
def test_on_ollamas_routes_every_penalty_has_a_window(client, submitted, options, penalty, window):
    client.post(
        "/api/generate", prompt="a", stream=False, options={"num_predict": 1, "presence_penalty": 1.5, **options}
    )
    sampling = submitted[-1].sampling
    assert (sampling.presence_penalty, sampling.repetition_context_size) == (penalty, window)
    assert sampling.uses_window == bool(window)
