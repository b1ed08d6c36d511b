import codecs
import json

import pytest
from support.servers import CHAT, user

BODY = json.dumps({"messages": [user("café")], "max_tokens": 2, "temperature": 0}, indent=2, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_body_as_windows_saves_it_is_read_right(client, encoding):
    reply = json.loads(client.send("POST", CHAT, codecs.encode(BODY.replace("\n", "\r\n") + "\r\n", encoding)).data)
    plain = client.post(CHAT, **json.loads(BODY))
    assert (reply["choices"], reply["usage"]["prompt_tokens"]) == (plain["choices"], plain["usage"]["prompt_tokens"])


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (BODY.encode("cp1252"), 400, "send it as UTF-8"),
        (b"'{messages: [{role: user}]}'", 400, "quotes"),
        (b"", 400, "empty"),
        (b"[" + b"0," * 5_000_000 + b"0]", 413, "commas"),
    ],
    ids=range(4),
)
def test_a_body_that_cannot_be_read_is_refused_with_the_cause(client, body, status, cause):
    response = client.send("POST", CHAT, body)
    assert response.status == status and cause in json.loads(response.data)["error"]["message"]
