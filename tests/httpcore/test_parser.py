from itertools import pairwise

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmlm.httpcore.limits import Limits
from warmlm.httpcore.messages import HttpError, Request
from warmlm.httpcore.parser import Continue, Parser

SMALL = Limits(request_line_bytes=200, header_bytes=400, header_count=12, body_bytes=1000)
POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


def parse(data, cuts=()):
    """The events, and then the status of the error, if any."""
    parser, events = Parser(SMALL), []
    try:
        for start, end in pairwise([0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]):
            parser.feed(data[start:end])
            events += iter(parser.next_event, None)
    except HttpError as error:
        events.append(error.status)
    return events


def by_h11(data):
    requests = []
    while data:
        connection = h11.Connection(h11.SERVER)
        connection.receive_data(data)
        head, body, headers = connection.next_event(), b"", {}
        while isinstance(event := connection.next_event(), h11.Data):
            body += event.data
        assert isinstance(event, h11.EndOfMessage)
        for name, value in head.headers:
            headers.setdefault(name.decode(), []).append(value.decode("latin-1"))
        path, _, query = head.target.decode().partition("?")
        headers = {name: ", ".join(values) for name, values in headers.items()}
        requests.append(Request(head.method.decode(), path, query, (1, int(head.http_version[-1:])), headers, body))
        data = connection.trailing_data[0]
    return requests


FIELDS = st.lists(st.from_regex(rb"[xX]-[a-cA-C]:[ \t]{0,2}([!-~\x80-\xff][ -~]{0,8})?", fullmatch=True), max_size=4)


@st.composite
def requests(draw):
    line = draw(st.from_regex(rb"(GET|POST|HEAD) /[a-z/]{0,6}(\?[a-z=&?]{0,5})? HTTP/1\.[01]", fullmatch=True))
    lines, pieces = [line, b"hOsT: a:1", *draw(FIELDS)], draw(st.lists(st.binary(min_size=1, max_size=30), max_size=3))
    if line.endswith(b"1") and draw(st.booleans()):
        extension = draw(st.sampled_from([b"", b";a", b';a="b c"']))
        body = b"".join(b"%X%s\r\n%s\r\n" % (len(piece), extension, piece) for piece in pieces)
        body += b"\r\n".join([b"0", *draw(FIELDS), b"", b""])
        lines.append(b"Transfer-Encoding: chunked")
    else:
        body = b"".join(pieces)
        lines += [b"content-length: %d" % len(body)] * bool(body)
    return b"\r\n".join([*lines, b"", body])


PIPELINES = st.lists(requests(), min_size=1, max_size=3).map(b"".join)
CUTS = st.lists(st.integers(0, 2000), max_size=12)


@given(PIPELINES, CUTS)
def test_any_split_parses_as_h11_does(data, cuts):
    assert parse(data, cuts) == parse(data, range(len(data))) == by_h11(data)


@given(PIPELINES, st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3) | st.just(b"x" * 500), CUTS)
def test_damaged_bytes_give_one_outcome_for_every_split(data, place, removed, added, cuts):
    place %= len(data)
    data = data[:place] + added + data[place + removed :]
    assert parse(data) == parse(data, cuts) == parse(data, range(len(data)))


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (POST + b"Content-Length: +1\r\n\r\n", 400),
        (POST + b"Content-Length: \xb2\r\n\r\n", 400),
        (POST + b"Content-Length : 1\r\n\r\n", 400),
        (POST + b"A: b\r\n folded\r\n\r\n", 400),
        (POST + b"A: b\rc\r\n\r\n", 400),
        (POST + b"Host: b\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET  / HTTP/1.1\r\n", 400),
        (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: chunked, gzip\r\n\r\n", 400),
        (CHUNKED + b"1\nx\r\n", 400),
        (CHUNKED + b"0x1\r\n", 400),
        (CHUNKED + b"1\r\nxy\r\n", 400),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (b"GET / HTTP/2.0\r\n", 505),
        (POST + b"Expect: more\r\n\r\n", 417),
        (POST + b"Content-Length: 1001\r\nExpect: 100-continue\r\n\r\n", 413),
        (POST + b"Content-Length: " + b"9" * 300 + b"\r\n\r\n", 413),
        (CHUNKED + b"FFFF\r\n", 413),
        (b"GET /" + b"a" * 200, 414),
        (POST + b"A: " + b"b" * 400, 431),
        (POST + b"A: b\r\n" * 12, 431),
    ],
)
def test_bad_requests_get_their_status(data, status):
    assert parse(data) == [status]


def test_continue_comes_before_the_body_and_never_for_http_1_0():
    head = b"POST / HTTP/1.%d\r\nHost: a\r\nExpect: 100-Continue\r\nContent-Length: 2\r\n\r\n"
    assert (parse(head % 1), parse(head % 0)) == ([Continue()], [])


def test_what_the_rfc_asks_us_to_tolerate_is_read():
    (request,) = parse(b"\r\nPOST http://b:1/a%2Fb?c HTTP/1.1\nHost: a\nContent-Length: 2, 2\n\nhi\r\n")
    assert (request.path, request.query, request.headers["host"], request.body) == ("/a/b", "c", "b:1", b"hi")


def test_closing_frees_a_partial_body_at_once():
    parser = Parser(Limits())
    parser.feed(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\npartial")
    assert parser.next_event() is None and parser.buffered == 7
    parser.close()
    assert parser.next_event() is None and parser.buffered == 0
