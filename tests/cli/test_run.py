"""`warmlm run`, with a prompt, a pipe or a person at the terminal."""

import io

import pytest
from support.servers import in_process
from support.tiny import THINKING

from warmlm.cli.connection import Connection


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny(template=THINKING)) as client:
        yield client


@pytest.fixture
def sent(monkeypatch):
    """Holds the contents of the messages in each request."""
    requests = []
    post = Connection.post

    def recording(connection, path, body):
        requests.append([message["content"] for message in body["messages"]])
        return post(connection, path, body)

    monkeypatch.setattr(Connection, "post", recording)
    return requests


@pytest.fixture
def run(command, server, script, monkeypatch):
    script.say(server.served, "Hmm.\n</think>\n\nYes.")

    def run(*words, piped=b"", typed=None):
        stdin = io.TextIOWrapper(io.BytesIO(piped if typed is None else typed.encode()))
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", stdin)
        return command("run", server.served.name, *words, "--port", server.address[1])

    return run


def test_only_the_answer_goes_to_stdout(run, sent):
    result = run("--system", "Be brief.", "Is", "it?")
    assert (result.out, result.err.strip(), sent) == ("Yes.\n", "Hmm.", [["Be brief.", "Is it?"]])


def test_piped_text_comes_first_however_it_was_saved(run, sent):
    run("Sum up.", piped=b"\xef\xbb\xbfZo\xc3\xab\r\nwrote\r\n")
    assert sent == [["Zoë\nwrote\n\nSum up."]]
    assert "not UTF-8" in run(piped="Zoë".encode("utf-16")).err
    assert "no prompt" in run().err


def test_a_chat_keeps_its_turns_until_it_is_cleared(run, sent):
    assert run(typed='One\n"""Two\n lines"""\n/clear\nThree\n/bye\nFour\n').status == 0
    assert sent == [["One"], ["One", "Yes.", "Two\n lines"], ["Three"]]


def test_a_chat_goes_on_after_a_refusal(run, sent):
    result = run(typed="x" * 5000 + "\nAnother\n")
    assert "too long" in result.err and "Yes." in result.out and sent[-1] == ["Another"]


def test_with_no_server_it_loads_the_model_itself(command, no_server, tiny, monkeypatch, server, script):
    script.say(server.served, "Hello")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
    result = command("run", tiny(), "--max-tokens", 3, "--temperature", 0)
    assert (result.status, result.out) == (0, "Hel\n") and "cut off" in result.err
