import asyncio
import http.client
import select
import socket
from contextlib import asynccontextmanager, contextmanager

import pytest
from support.servers import wait_until

from warmlm.httpcore import sse
from warmlm.httpcore.json_body import parse_json
from warmlm.httpcore.limits import Limits
from warmlm.httpcore.listener import Listener
from warmlm.httpcore.messages import Response
from warmlm.httpcore.router import Router
from warmlm.server import in_background


class Echo:
    def __init__(self):
        self.sent = self.closed = 0
        self.respond = Router()
        for method, path, handler in (
            ("POST", "/", self.echo),
            ("GET", "/events/*", self.events),
            ("GET", "/bug", self.bug),
        ):
            self.respond.add(method, path, handler)

    async def echo(self, request):
        await asyncio.sleep(0.05 if request.body == b"slow" else 0)
        return Response(200, request.body, {"X-Query": request.query.replace("%0A", "\r\n")})

    async def events(self, request):
        async def events():
            for _ in range(int(request.path.rpartition("/")[2])):
                self.sent += 1
                yield sse.event(b"x" * 1000)

        return Response(
            200, events(), {"Content-Type": "text/event-stream"}, lambda: setattr(self, "closed", self.closed + 1)
        )

    async def bug(self, request):
        raise KeyError

    def admits(self, head):
        return "x-stranger" not in head.headers

    def refuse(self, error, request):
        return Response(error.status, str(error).encode(), error.headers)


@contextmanager
def serving(host="127.0.0.1", path=None, **limits):
    application = Echo()

    @asynccontextmanager
    async def listening():
        listener = Listener(application, Limits(**limits))
        yield await (listener.listen_unix(path) if path else listener.listen_tcp(host, 0))
        await listener.close()

    with in_background(listening()) as url:
        application.url = url
        application.connect = lambda: socket.create_connection((host, int(url.rpartition(":")[2])), 10)
        yield application


def post(body, query=b""):
    return b"POST /?%s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (query, len(body), body)


def get(path, method="GET", version="1.1"):
    return f"{method} {path} HTTP/{version}\r\nHost: a\r\n\r\n".encode()


def exchange(sock, data, method=None):
    sock.sendall(data)
    response = http.client.HTTPResponse(sock, method=method)
    response.begin()
    return response.status, response.headers, response.read()


def test_one_socket_survives_streams_errors_and_head():
    with serving() as app, app.connect() as sock:
        assert exchange(sock, get("/events/2"))[2] == (b"data: " + b"x" * 1000 + b"\n\n") * 2
        assert exchange(sock, get("/events/2", "HEAD"), "HEAD")[::2] == (200, b"")
        assert [exchange(sock, get(path))[0] for path in ("/bug", "/nothing")] == [500, 404]
        status, headers, _ = exchange(sock, get("/"))
        assert (status, headers["Allow"]) == (405, "POST, OPTIONS")
        assert exchange(sock, post(b"still here"))[2] == b"still here"
        assert (app.sent, app.closed) == (2, 2)


def test_pipelined_requests_are_answered_in_order():
    with serving() as app, app.connect() as sock:
        sock.sendall(post(b"slow") + post(b"quick") + get("/nothing", version="1.0"))
        data = sock.makefile("rb").read()
    assert data.index(b"slow") < data.index(b"quick") < data.index(b"404")


def test_an_http_1_0_stream_is_not_chunked_and_ends_by_closing():
    with serving() as app, app.connect() as sock:
        _, headers, body = exchange(sock, get("/events/1", version="1.0"))
    assert (headers["Transfer-Encoding"], headers["Connection"], len(body)) == (None, "close", 1008)


def test_continue_is_sent_at_once():
    with serving() as app, app.connect() as sock:
        sock.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert exchange(sock, b"hi")[2] == b"hi"


def test_a_refusal_reaches_a_client_that_is_still_sending():
    with serving(body_bytes=10) as app, app.connect() as sock:
        assert exchange(sock, post(b"x" * 8_000_000))[0] == 413
        assert sock.recv(1) == b""


@pytest.mark.parametrize("sent", [b"GET / HT", post(b"abc")[:-1]])
def test_a_slow_sender_gets_408(sent):
    with serving(head_seconds=0.1, body_seconds=0.1) as app, app.connect() as sock:
        assert exchange(sock, sent)[0] == 408


def test_an_idle_connection_is_closed_quietly():
    with serving(idle_seconds=0.1) as app, app.connect() as sock:
        assert sock.recv(1) == b""


def test_too_many_connections_get_503_until_one_closes_and_refused_ones_take_no_place():
    def is_admitted():
        with app.connect() as sock:
            return exchange(sock, post(b"c"))[0] == 200

    with serving(connections=1, linger_seconds=60) as app, app.connect() as first:
        exchange(first, post(b"a"))
        with app.connect() as second:
            status, headers, _ = exchange(second, post(b"b"))
            assert (status, headers["Retry-After"]) == (503, "1")
            first.close()
            wait_until(is_admitted, 10)


def test_a_stream_waits_for_its_reader_and_then_drops_it():
    with serving(write_seconds=0.3) as app, app.connect() as sock:
        sock.sendall(get("/events/10000000"))
        wait_until(lambda: app.closed)
        assert app.sent < 20_000


def test_text_in_a_header_or_an_event_stays_text():
    with serving() as app, app.connect() as sock:
        assert exchange(sock, post(b"", b"a%0AEvil:1"))[1]["Evil"] is None
    assert sse.event(b"a\n\ndata: b") == b"data: a\ndata: \ndata: data: b\n\n"


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serving("::1") as app, app.connect() as sock:
        assert exchange(sock, post(b"six"))[2] == b"six"


def test_a_unix_socket_replaces_a_stale_one_and_is_private(tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serving(path=path), socket.socket(socket.AF_UNIX) as sock:
        sock.connect(str(path))
        assert (exchange(sock, post(b"hi"))[2], path.stat().st_mode & 0o777) == (b"hi", 0o600)
    assert not path.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_is_read_as_windows_tools_save_it(encoding):
    assert parse_json('{\r\n"a": "é"}\r\n'.encode(encoding), 3) == {"a": "é"}


def test_json_depth_is_limited():
    assert parse_json("[[[1]]]", 3) == [[[1]]]
    for text in ("[[[[]]]]", "[" * 100_000):
        with pytest.raises(ValueError, match="more than 3 levels"):
            parse_json(text, 3)


def test_a_stranger_is_answered_before_its_body_is_read():
    with serving() as server, server.connect() as sock:
        sock.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nX-Stranger: 1\r\nContent-Length: 999999\r\n\r\n")
        assert b"Connection: close" in sock.recv(4096)


def test_bodies_are_limited_together_and_small_requests_still_pass():
    with serving(all_bodies_bytes=300_000) as server, server.connect() as first, server.connect() as second:
        request = post(b"x" * 250_000)
        first.sendall(request[:-1])
        second.sendall(request[:-1])
        [refused], _, _ = select.select([first, second], [], [], 10)  # the server may read them in either order
        assert exchange(refused, b"")[0] == 503
        with server.connect() as third:
            assert exchange(third, post(b"small"))[0] == 200
        assert exchange(second if refused is first else first, request[-1:])[0] == 200
