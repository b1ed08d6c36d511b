"""Input that is longer than the context: refused with the remedy, or cut with a notice."""

import pytest
from support.servers import CHAT, in_process, user

SYSTEM = {"role": "system", "content": "Help."}
HISTORY = [
    *(message for turn in range(8) for message in (user(f"Q{turn} " * 10), {"role": "assistant", "content": "A"})),
    user("The last question"),
]
CHATS = {
    CHAT: {"messages": [SYSTEM, *HISTORY], "max_tokens": 1},
    "/v1/messages": {"system": "Help.", "messages": HISTORY, "max_tokens": 1},
    "/v1/responses": {"instructions": "Help.", "input": HISTORY, "max_output_tokens": 1},
}


@pytest.fixture(scope="module")
def small(tiny):
    with in_process(tiny(), max_seq_len=256) as client:
        yield client


@pytest.mark.parametrize("path", CHATS)
def test_old_turns_are_dropped_only_on_request_and_the_reply_says_so(small, submitted, path):
    message = small.post(path, 400, **CHATS[path])["error"]["message"]
    assert message.startswith("prompt is too long: ") and "--truncate" in message
    switch = {"truncation": "auto"} if "responses" in path else {"truncate": True}
    assert small.post(path, **CHATS[path], **switch)["truncated"]["messages"] > 0
    assert "Help." in submitted.text and "The last question" in submitted.text and "Q0" not in submitted.text
    assert '"truncated"' in small.send("POST", path, {**CHATS[path], **switch, "stream": True}).data.decode()


def test_a_completion_loses_its_start_and_echoes_what_the_model_read(small):
    reply = small.post("/v1/completions", prompt="x" * 400 + "end", truncate_prompt_tokens=-1, echo=True, max_tokens=0)
    text = reply["choices"][0]["text"]
    assert text.endswith("end") and len(text) + reply["truncated"]["tokens"] == 403


def test_the_flag_is_the_default_and_a_request_can_overrule_it(tiny):
    with in_process(tiny(), max_seq_len=256, truncate=True) as client:
        assert "truncated" in client.post(CHAT, **CHATS[CHAT])
        assert "truncated" not in client.chat(max_tokens=1)
        client.post(CHAT, 400, **CHATS[CHAT], truncate=False)
        client.post("/v1/responses", 400, **CHATS["/v1/responses"], truncation="disabled")
        assert client.post("/v1/messages/count_tokens", **CHATS["/v1/messages"])["input_tokens"] > 256
