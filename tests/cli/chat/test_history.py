"""The file that keeps what the user typed."""

import pytest

from warmlm.cli.chat import history
from warmlm.cli.chat.history import History


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return History(is_on=True)


def test_chats_share_one_private_file(kept):
    kept.add("one\nZoë\u2028")
    kept.path.chmod(0o644)
    History(is_on=True).add("two")
    kept.add("three")
    assert kept.read() == ["one\nZoë\u2028", "two", "three"]
    assert [path.stat().st_mode & 0o777 for path in kept.path.parent.iterdir()] == [0o600]


def test_the_file_is_bounded(kept, monkeypatch):
    monkeypatch.setattr(history, "MAX_ENTRIES", 3)
    for entry in ("a", "b", "c", "d", "c", " ", "x" * history.MAX_ENTRY_BYTES):
        kept.add(entry)
    assert kept.read() == ["b", "d", "c"]


def test_damaged_lines_are_skipped(kept):
    kept.path.parent.mkdir()
    kept.path.write_bytes(b'\xef\xbb\xbf"a"\r\n\xff\n7\n"\\u0000"\n"b"\r\n"cut')
    assert kept.read() == ["a", "b"]


def test_a_file_that_cannot_be_written_warns_once(kept, capsys):
    kept.path.mkdir(parents=True)
    kept.add("a")
    kept.add("b")
    assert capsys.readouterr().err.count("can't keep the history") == 1
    assert list(kept.path.parent.iterdir()) == [kept.path]
