"""What the model is shown of documents, files, and the parts that it can't read."""

import base64

import pytest
from support.servers import CHAT, user

MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"


def encoded(data):
    return base64.b64encode(data).decode()


PDF = encoded(b"%PDF-1.4\n" + bytes(3000))
NOTES = encoded("\ufeffcafé\r\nopen\r\n".encode())
BLOCKS = [
    ({"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}, "Title: T\n\nBody"),
    ({"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Body"}]}}, "Body"),
    ({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": PDF}}, "[PDF omitted"),
    ({"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}, "[document omitted"),
    (
        {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "Body"}]},
        "Title: T\nSource: S\n\nBody",
    ),
]
FILES = [
    ({"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}, "File: a.pdf\n\n[PDF omitted"),
    ({"filename": "a.txt", "file_data": f"data:text/plain;base64,{NOTES}"}, "File: a.txt\n\ncafé\nopen\n"),
    ({"filename": "a.txt", "file_data": NOTES}, "café\nopen\n"),
    ({"filename": "a.txt", "file_data": encoded("café".encode("cp1252"))}, "not UTF-8"),
    ({"file_id": "file-1"}, "stores no files"),
]


@pytest.mark.parametrize(("block", "shown"), BLOCKS)
def test_a_block_reaches_the_model_from_a_users_turn_and_from_a_result(client, submitted, block, shown):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    for content in ([block], [result]):
        client.post(MESSAGES, messages=[user(content)], max_tokens=1)
        assert shown in submitted.text and len(submitted.text) < 400


@pytest.mark.parametrize(("file", "shown"), FILES)
def test_a_text_file_is_read_and_another_gets_a_placeholder(client, submitted, file, shown):
    client.post(CHAT, messages=[user([{"type": "file", "file": file}])], max_tokens=1)
    in_chat = submitted.text
    client.post(RESPONSES, input=[user([{"type": "input_file", **file}])], max_output_tokens=1)
    assert shown in in_chat and submitted.text == in_chat


def test_audio_gets_a_placeholder(client, submitted):
    client.chat(messages=[user([{"type": "input_audio", "input_audio": {}}])], max_tokens=1)
    assert "[audio omitted" in submitted.text


IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
REPLY = {"role": "assistant", "content": "A cat"}


@pytest.mark.parametrize(
    ("path", "name", "shown"),
    [
        (CHAT, "messages", user([{"type": "image_url", "image_url": {"url": "https://a"}}])),
        (MESSAGES, "messages", user([IMAGE_BLOCK])),
        (MESSAGES, "messages", user([{"type": "document", "source": {"type": "content", "content": [IMAGE_BLOCK]}}])),
        (RESPONSES, "input", user([{"type": "input_image", "image_url": "https://a"}])),
        ("/api/chat", "messages", user("What is it?") | {"images": ["AAAA"]}),
    ],
)
def test_an_image_that_the_model_cannot_see_is_refused_only_in_the_last_message(client, submitted, path, name, shown):
    short = {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}, "stream": False}
    for after in ([], [{"role": "system", "content": "Be brief."}], *([[REPLY]] if path != RESPONSES else [])):
        error = client.post(path, 400, **{name: [shown, *after]}, **short)["error"]
        assert "has an image, but this model reads only text" in str(error)
    for after in ([REPLY, user("Sure?")], [user("Never mind.")]):
        client.post(path, **{name: [shown, *after]}, **short)
        assert "[image omitted: this model reads only text]" in submitted.text


def test_an_agent_goes_on_after_a_tool_returned_an_image(client, submitted):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Here."}
    for content in ([result | {"content": [IMAGE_BLOCK]}], [result, IMAGE_BLOCK]):
        client.post(MESSAGES, messages=[user("Look."), call, user(content)], max_tokens=1)
        assert "[image omitted" in submitted.text


def test_citations_are_refused_where_a_document_asks_for_them(client):
    for enabled, status in ((True, 400), (False, 200)):
        block = BLOCKS[0][0] | {"citations": {"enabled": enabled}}
        for content in ([block], [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]):
            reply = client.post(MESSAGES, status, messages=[user(content)], max_tokens=1)
            assert not enabled or "citations.enabled asks for citations" in reply["error"]["message"]
    cited = {"type": "text", "text": "Body", "citations": [{"type": "char_location", "cited_text": "Body"}]}
    client.post(MESSAGES, messages=[user("Hi"), {"role": "assistant", "content": [cited]}, user("So?")], max_tokens=1)


def test_a_past_refusal_and_a_past_function_call_are_kept(agent, submitted):
    history = [
        user("a"),
        {"role": "assistant", "content": None, "refusal": "I can't."},
        user("b"),
        {"role": "assistant", "function_call": {"name": "look", "arguments": '{"at": "sky"}'}},
        {"role": "function", "name": "look", "content": "Blue"},
    ]
    agent.chat(messages=history, max_tokens=1)
    assert "I can't." in submitted.text
    assert '{"name": "look", "arguments": {"at": "sky"}}' in submitted.text and "tool\nBlue" in submitted.text


def test_another_providers_hosted_tools_leave_their_text(client, submitted):
    hit = {"type": "web_search_result", "title": "Rain", "url": "https://a", "encrypted_content": "OPAQUE"}
    searched = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [hit]},
    ]
    client.post(MESSAGES, messages=[user("a"), {"role": "assistant", "content": searched}, user("b")], max_tokens=1)
    assert "Oslo" in submitted.text and "Rain\nhttps://a" in submitted.text and "OPAQUE" not in submitted.text

    items = [{"type": "web_search_call", "action": {"query": "Oslo"}}, {"type": "mcp_call", "output": "Snow"}]
    client.post(RESPONSES, input=[user("a"), *items, user("b")], max_output_tokens=1)
    assert "Snow" in submitted.text and "Oslo" not in submitted.text


def test_both_parts_of_an_agents_message_reach_the_model(client, submitted):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    client.post(RESPONSES, input=[{"type": "agent_message", "content": parts}], max_output_tokens=1)
    assert "user\nTask:\n\nCount." in submitted.text
