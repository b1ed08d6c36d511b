from contextlib import nullcontext

import pytest
from support.servers import CHAT, in_process, user

from warmlm.api.access import Access
from warmlm.errors import RequestError
from warmlm.httpcore.messages import Request
from warmlm.settings import Settings

ASK = {"messages": [user("a")], "max_tokens": 1, "stream": True}


@pytest.fixture(scope="module")
def guarded(tiny):
    with in_process(tiny(), api_key="key", allow_origin=("https://app.example",), allow_host=("box",)) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer kez"}, 401),
        ({"x-api-key": "é"}, 401),
        ({"Authorization": "bearer key"}, 200),
        ({"x-api-key": "key"}, 200),
    ],
)
def test_the_key_guards_all_but_health(guarded, headers, status):
    assert [guarded.send("GET", path, headers=headers).status for path in ("/v1/models", "/health")] == [status, 200]


@pytest.mark.parametrize(
    "origin", ["http://localhost:3000", "http://[::1]:5", "app://obsidian.md", "https://app.example"]
)
def test_an_allowed_origin_gets_cors_on_preflights_errors_and_streams(guarded, origin):
    preflight = guarded.send("OPTIONS", CHAT, headers={"Origin": origin, "Access-Control-Request-Headers": "x-novel"})
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-novel"
    keyed = {"Origin": origin, "x-api-key": "key"}
    responses = [
        preflight,
        guarded.send("POST", CHAT, ASK, {"Origin": origin}),
        guarded.send("POST", CHAT, b"{", keyed),
        guarded.send("POST", CHAT, ASK, keyed),
    ]
    assert [(each.status, each.headers["Access-Control-Allow-Origin"]) for each in responses] == [
        (status, origin) for status in (204, 401, 400, 200)
    ]


@pytest.mark.parametrize("origin", ["https://evil.example", "http://localhost.evil.example", "null", "http://["])
def test_a_foreign_page_is_refused_with_the_flag_that_would_allow_it(client, origin):
    response = client.send("POST", CHAT, ASK, {"Origin": origin})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (
        403,
        None,
    ) and b"--allow-origin" in response.data


@pytest.mark.parametrize(
    ("host", "status"), [("evil.example:80", 403), ("host.docker.internal:8080", 200), ("BOX", 200), ("[::1]", 200)]
)
def test_an_unknown_host_name_is_refused(guarded, host, status):
    response = guarded.send("GET", "/health", headers={"Host": host})
    assert response.status == status and (b"--allow-host" in response.data) == (status == 403)


@pytest.mark.parametrize(
    ("name", "options", "allowed"),
    [
        ("192.0.2.7", {}, True),
        ("rebound.example", {}, False),
        ("box.lan", {"allow_host": ("box.lan",)}, True),
        ("box.lan", {"api_key": "key"}, True),
    ],
)
def test_off_loopback_our_own_page_is_allowed_unless_its_name_could_be_a_strangers(name, options, allowed):
    access = Access(Settings(host="0.0.0.0", **options))
    headers = {"host": f"{name}:8080", "origin": f"http://{name}:8080", "x-api-key": "key"}
    with nullcontext() if allowed else pytest.raises(RequestError, match="--allow-origin"):
        access.check(Request("POST", CHAT, "", (1, 1), headers))
    with pytest.raises(RequestError, match="--allow-origin"):
        access.check(Request("POST", CHAT, "", (1, 1), headers | {"origin": "http://192.0.2.8:8080"}))


def test_the_pages_files_need_no_key_and_metrics_do(guarded):
    paths = ("/", "/page/main.js", "/page/../metrics", "/page/%2e%2e/cli.py", "/metrics")
    assert [guarded.send("GET", path).status for path in paths] == [200, 200, 404, 404, 401]


def test_each_refusal_is_logged_on_one_line_with_its_route_status_and_reason(tiny, caplog):
    with in_process(tiny(), start=False, api_key="secret") as own:
        own.send("GET", "/v1/models", headers={"Authorization": "Bearer wrong"})
        own.send("GET", "/a%0Aforged%1B", headers={"Authorization": "Bearer secret"})
    unauthorised, unknown = [record.getMessage() for record in caplog.records if record.name == "warmlm"]
    assert unauthorised.startswith("GET /v1/models got 401: ") and "wrong" not in unauthorised
    assert unknown == r"GET /a\nforged\x1b got 404: there is no route /a\nforged\x1b"


def test_a_bad_request_is_logged_with_its_reason(client, caplog):
    client.chat(400, top_p=7)
    assert "POST /v1/chat/completions got 400: top_p must be a number from 0 to 1, got 7" in caplog.text
