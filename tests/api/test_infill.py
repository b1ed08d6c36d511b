"""Filling in the middle, by `suffix` on completions and by /infill."""

import pytest

AROUND = {"input_prefix": "def f():\n", "prompt": "    re", "input_suffix": "\nf()"}
PROMPT = "<|fim_prefix|>def f():\n    re<|fim_suffix|>\nf()<|fim_middle|>"


def test_both_routes_give_the_same_prompt_and_stop_at_a_fim_token(agent, script, submitted):
    script.say(agent.served, "turn 1", "<|file_sep|>", "junk")
    reply = agent.post("/v1/completions", prompt="def f():\n    re", suffix="\nf()")
    assert (submitted.text, reply["choices"][0]["text"]) == (PROMPT, "turn 1")
    reply = agent.post("/infill", **AROUND)
    assert (submitted.text, reply["content"], reply["stop_type"]) == (PROMPT, "turn 1", "eos")
    assert reply["tokens_cached"] == reply["tokens_evaluated"] - 1


def test_other_files_come_first_and_typing_at_the_cursor_stays_warm(agent, submitted):
    files = [{"filename": "b.py", "text": "B = 2\n" * 30}]
    agent.post("/infill", **AROUND, input_extra=files, n_predict=1)
    assert submitted.text.startswith("<|file_sep|>b.py\nB = 2")
    typed = agent.post("/infill", **AROUND | {"prompt": "    ret"}, input_extra=files, n_predict=1)
    assert typed["timings"]["prompt_n"] < 10


@pytest.mark.parametrize(
    ("options", "content", "stop_type"),
    [
        ({}, "a\n    b\n\n  c\nd", "eos"),
        ({"n_indent": 4}, "a\n    b\n\n  ", "limit"),
        ({"stop": ["b"]}, "a\n    ", "word"),
        ({"n_predict": 1}, "a", "limit"),
    ],
)
def test_how_an_infill_ends_streamed_or_not(agent, script, options, content, stop_type):
    script.say(agent.served, "a\n    b\n\n  c\nd")
    reply = agent.post("/infill", **AROUND, **options)
    events = agent.events("/infill", **AROUND, **options)
    assert reply["content"] == "".join(event["content"] for event in events) == content
    assert reply["stop_type"] == events[-1]["stop_type"] == stop_type


def test_a_long_file_is_cut_around_the_cursor_and_stays_warm(agent, submitted):
    ask = {"input_prefix": "x" * 9000, "input_suffix": "<" + "y" * 9000, "n_predict": 1}
    assert "--truncate" in agent.post("/infill", 400, **ask)["error"]["message"]
    assert agent.post("/infill", **ask, prompt="q", truncate=True)["truncated"]
    before = submitted.text.partition("<|fim_suffix|><y")[0]
    agent.post("/infill", **ask, prompt="qu", truncate=True)
    assert before.endswith("xq") and submitted.text.startswith(before)


def test_a_model_without_fim_tokens_says_so(client):
    assert "FIM" in client.post("/infill", 400, **AROUND)["error"]["message"]
    assert client.post("/v1/completions", 400, prompt="a", suffix="b")["error"]["param"] == "suffix"
