"""`warmlm run`, with a prompt, a pipe or a person at the terminal."""

import io
import json
import os
import pty
import re
import select
import subprocess
import sys

import pytest
from support.pictures import mosaic, write_vision_model
from support.servers import in_process
from support.tiny import THINKING

from warmlm.cli.chat.history import History
from warmlm.cli.connection import Connection
from warmlm.config.variants import list_variants


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny(template=THINKING)) as client:
        yield client


@pytest.fixture
def chats(monkeypatch):
    """Holds the body of each chat request."""
    requests = []
    post = Connection.post

    def recording(connection, path, body):
        if path == "/api/chat":
            requests.append(json.loads(json.dumps(body)))
        return post(connection, path, body)

    monkeypatch.setattr(Connection, "post", recording)
    return requests


def contents(chats):
    return [[message["content"] for message in body["messages"]] for body in chats]


@pytest.fixture
def picture(tmp_path):
    mosaic(32, 32).save(tmp_path / "a picture.png")
    return tmp_path / "a picture.png"


@pytest.fixture
def run(command, server, script, monkeypatch):
    script.say(server.served, "Hmm.\n</think>\n\nYes.")

    def run(*words, piped=b"", typed=None, model=server.served.name):
        stdin = io.TextIOWrapper(io.BytesIO(piped if typed is None else typed.encode()))
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", stdin)
        return command("run", model, *words, "--port", server.address[1])

    return run


def test_only_the_answer_goes_to_stdout(run, chats):
    result = run("--system", "Be brief.", "Is", "it?")
    assert (result.out, result.err.strip(), contents(chats)) == ("Yes.\n", "Hmm.", [["Be brief.", "Is it?"]])


def test_piped_text_comes_first_however_it_was_saved(run, chats):
    run("Sum up.", piped=b"\xef\xbb\xbfZo\xc3\xab\r\nwrote\r\n")
    assert contents(chats) == [["Zoë\nwrote\n\nSum up."]]
    assert "not UTF-8" in run(piped="Zoë".encode("utf-16")).err
    assert "no prompt" in run().err


def test_a_chat_keeps_its_turns_until_it_is_cleared(run, chats):
    assert run(typed='One\n"""Two\n lines"""\n/clear\nThree\n/bye\nFour\n').status == 0
    assert contents(chats) == [["One"], ["One", "Yes.", "Two\n lines"], ["Three"]]


def test_a_chat_goes_on_after_a_refusal(run, chats):
    result = run(typed="x" * 5000 + "\nAnother\n")
    assert "too long" in result.err and "Yes." in result.out and contents(chats)[-1] == ["Another"]


def test_with_no_server_it_loads_the_model_itself(command, no_server, tiny, monkeypatch, server, script):
    script.say(server.served, "Hello")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
    result = command("run", tiny(), "--max-tokens", 3, "--temperature", 0)
    assert (result.status, result.out) == (0, "Hel\n") and "cut off" in result.err


def test_a_server_with_one_model_does_not_stand_in_for_another(run, chats, tmp_path):
    assert run("Hi", model=tmp_path / "missing").status == 1
    assert not chats


def test_verbose_reports_speeds_and_cache_hits_on_stderr(run):
    result = run("--verbose", "--hidethinking", typed="A question that no other test asks\nAnother\n")
    first, second = [int(count) for count in re.findall(r"(\d+) from the cache", result.err)]
    assert second > first and len(re.findall(r"reply .* tokens/s", result.err)) == 2
    assert "tokens" not in result.out and "Hmm" not in result.err


def test_a_format_is_json_or_a_schema_or_its_file(run, chats, tmp_path):
    schema = {"enum": ["oui"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=1), encoding="utf-8-sig", newline="\r\n")
    for given in (json.dumps(schema), tmp_path / "schema.json"):
        assert json.loads(run("--think", "Well?", "--format", given).out) == "oui"
    run("--think=false", "Well?", "--format", "json", "--max-tokens", 1)
    assert [(body["format"], body["think"]) for body in chats] == [(schema, True), (schema, True), ("json", False)]


def test_set_applies_to_the_next_messages(run, chats):
    lines = [
        '/set system """Be\nbrief."""',
        "/set parameter temperature 0.5",
        '/set parameter stop "a b" \\n\\n',
        "/set nothink",
        "/set format json",
        "/set noformat",
        "One",
        "/clear",
        "Two",
        "/show system",
        "/show parameters",
    ]
    result = run(typed="\n".join(lines))
    assert contents(chats) == [["Be\nbrief.", "One"], ["Be\nbrief.", "Two"]]
    assert chats[0]["options"] == {"temperature": 0.5, "stop": ["a b", "\n\n"]}
    assert (chats[0]["think"], chats[0]["format"]) == (False, None)
    assert "Be\nbrief.\n" in result.out and 'temperature 0.5\nstop "a b"\n' in result.out


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("/sve x", "unknown command /sve"),
        ("/", "unknown command /"),
        ("/bye!", "unknown command /bye!"),
        ("/a\x1b[2J", "unknown command /a[2J"),
        ("/set colour red", "unknown command /set colour"),
        ("/show all", "unknown command /show all"),
        ("/set parameter heat 1", "temperature"),
        ("/set parameter top_p 2", "from 0 to 1"),
        ("/set parameter num_ctx 8192", "--max-seq-len"),
        ('/set parameter stop "a', "not closed"),
        ("/set format {", "not JSON"),
        ("/set format yaml", "expected json"),
        ("/set think hard", "low, medium"),
        ("/save two words", "one name"),
        ("/load ./missing", "missing"),
    ],
)
def test_a_mistaken_command_says_so_and_changes_nothing(run, chats, line, complaint):
    assert complaint in run(typed=f"One\n{line}\nTwo\n").err
    assert contents(chats) == [["One"], ["One", "Yes.", "Two"]]
    assert {**chats[1], "messages": None} == {**chats[0], "messages": None}


def test_a_message_may_start_with_a_path(run, chats):
    messages = ["/etc/hosts is what?", "/tmp, why?", "/* comment */", "// comment"]
    run(typed="\n".join([*messages, '"""/set"""']))
    assert [turns[-1] for turns in contents(chats)] == [*messages, "/set"]


def test_a_text_model_refuses_an_image_and_keeps_the_conversation(run, chats, picture):
    assert "reads only text" in run(typed=f"One\nSee '{picture}'\nTwo\n").err
    assert contents(chats) == [["One"], ["One", "Yes.", "Two"]]
    assert run(picture).status == 1


def test_load_starts_afresh_with_another_model(run, chats, picture, tmp_path):
    seer = write_vision_model(tmp_path / "seer", "idefics3")
    result = run("--max-tokens", 20, typed=f"One\n/load {seer}\n'{picture}' What?\n")
    assert (chats[1]["model"], contents(chats)[1], len(chats[1]["messages"][0]["images"])) == ("seer", ["What?"], 1)
    assert "warmlm: messages" not in result.err


def test_save_keeps_a_variant_that_goes_on_from_the_conversation(run, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert "--allow-pull" in run(typed="/save mine\n").err and not list_variants()
    own_server = ("--max-seq-len", 512)
    typed = "/set system Be brief.\n/set parameter top_k 3\nOne\n/save mine\n"
    run(*own_server, typed=typed, model=tiny(template=THINKING))
    result = run(typed="Two\n/save mine\n/show info\n", model="mine")
    assert "2 saved messages" in result.err and "top_k 3" in result.out and "Be brief." in result.out
    (variant,) = list_variants()
    assert [text for _, text in variant.options["messages"]] == ["One", "Yes.", "Two", "Yes."]


def test_the_config_files_server_table_does_not_override_a_model(run, chats, tmp_path):
    (tmp_path / "config.toml").write_text('[server]\nsystem = "Shout."\ntemperature = 2\n')
    run("Hi", "--top-k", 3, "--config", tmp_path / "config.toml")
    assert (contents(chats), chats[0]["options"]) == ([["Hi"]], {"top_k": 3})


def test_piped_text_never_attaches_a_file(run, chats, picture):
    assert run("Sum up.", piped=f"'{picture}'".encode()).status == 0
    assert chats[0]["messages"] == [{"role": "user", "content": f"'{picture}'\n\nSum up."}]


@pytest.mark.parametrize(("flags", "kept"), [((), ["One", "/set nohistory", "Three"]), (("--no-history",), ["Three"])])
def test_the_history_can_be_turned_off(run, flags, kept):
    run(*flags, typed="One\n/set nohistory\nTwo\n/set history\nThree\n")
    assert History(is_on=True).read() == kept


def test_at_a_real_terminal_lines_are_recalled_and_replies_stay_text(run, server, script):
    script.say(server.served, "Hmm.\n</think>\n\nA\x1b]0;title\x07B")
    History(is_on=True).add("/set parameter seed 4")
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "warmlm", "run", server.served.name, "--port", str(server.address[1])]
    process = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "vt100"})

    def press(keys, expected):
        os.write(ours, keys)
        screen = b""
        while b">>> " not in screen.partition(expected)[2]:
            assert select.select([ours], [], [], 30)[0], screen
            screen += os.read(ours, 4096)

    try:
        press(b"", b"for help")
        press(b"\x10" + b"2\r", b"seed is 42.")  # Ctrl-P is the up arrow.
        press(b"Hi\r", b"A]0;titleB")
        os.write(ours, b"/bye\r")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
