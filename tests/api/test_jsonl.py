import json

from hypothesis import given
from hypothesis import strategies as st

from warmlm.jsonl import LineError, LineReader, LineTooLong, encode_line

LIMIT = 20
LINES = {
    b'{"a": 1}': {"a": 1},
    b'\xef\xbb\xbf{"a": "\xc3\xa9"}\r': {"a": "é"},
    b"{}".ljust(LIMIT): {},
    b"{}".ljust(LIMIT + 1): LineTooLong,
    b"x" * 70: LineTooLong,
    b"[1]": LineError,
    b"\xff": LineError,
    b" \r": None,
}


def drain(reader):
    while True:
        try:
            message = reader.next_message()
        except LineError as error:
            yield type(error)
            continue
        if message is None:
            return
        yield message


@given(st.lists(st.sampled_from(list(LINES)), max_size=6), st.integers(1, 80))
def test_each_line_gives_one_outcome_however_the_bytes_are_cut(lines, size):
    data = b"\n".join(lines)
    reader = LineReader(LIMIT)
    outcomes = []
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size])
        outcomes += drain(reader)
    reader.feed_eof()
    assert [*outcomes, *drain(reader)] == [LINES[line] for line in lines if LINES[line] is not None]


def test_raw_bytes_can_follow_a_line():
    message = {"text": "a\nb\u2028"}
    reader = LineReader(100, json.loads)
    reader.feed(encode_line(message) + b"\n\0\n" + encode_line({}))
    assert (reader.next_message(), reader.take(3), reader.next_message()) == (message, b"\n\0\n", {})
