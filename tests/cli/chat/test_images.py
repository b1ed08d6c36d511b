"""Images that a message names by their paths."""

import base64
import os
import random
import re
import shlex
from pathlib import Path

import pytest

from warmlm.cli.chat import images
from warmlm.errors import StartupError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a.png", "b c.JPG"):
        Path(name).write_text(name)


def take(text, has_vision=True):
    rest, encoded = images.take_images(text, lambda: has_vision)
    return rest, [base64.b64decode(image).decode() for image in encoded]


@pytest.mark.parametrize(
    ("text", "rest", "found"),
    [
        ("What is ./a.png?", "What is ?", ["a.png"]),
        ("a.png ~/b\\ c.JPG Compare", "Compare", ["a.png", "b c.JPG"]),
        ('Read "~/b c.JPG" aloud', "Read aloud", ["b c.JPG"]),
        ("Read ./b c.JPG aloud", "Read aloud", ["b c.JPG"]),
        ("/etc has no ./a.png", "/etc has no", ["a.png"]),
        ("What?{folder}/a.png", "What?", ["a.png"]),
    ],
)
def test_a_path_is_found_as_people_type_it(text, rest, found, tmp_path):
    assert take(text.format(folder=tmp_path)) == (rest, found)


def test_any_name_is_found_as_terminals_write_a_dragged_file(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        path = tmp_path / ("".join(rng.choices("aé9 .'()&%#\u202f猫", k=rng.randint(1, 12))) + ".png")
        path.write_text(path.name)
        escaped = re.sub(r"([ '()&#])", r"\\\1", str(path))
        for written in (shlex.quote(str(path)), f'"{path}"', escaped, path.as_uri()):
            assert take(f"See {written} please") == ("See please", [path.name])


@pytest.mark.parametrize("has_vision", [True, False])
@pytest.mark.parametrize(
    "text", ["`./a.png`", "Run `cp ./a.png b`", "https://example.com/a.png", "logo.png", "./a.png.bak", "./a.pngs"]
)
def test_what_only_resembles_an_image_stays_text(text, has_vision):
    assert take(text, has_vision) == (text, [])


def test_a_text_model_refuses_only_a_plain_attempt_to_attach(capsys):
    with pytest.raises(StartupError, match="reads only text"):
        take("See ./a.png", has_vision=False)
    for text in ("Rename a.png", "Save it as ./new.png", "Sort:\n./a.png\n./z.txt"):
        assert take(text, has_vision=False) == (text, [])
    assert capsys.readouterr().err.count("sent as text") == 1


def test_a_missing_file_a_pipe_and_too_many_bytes_are_refused(monkeypatch):
    os.mkfifo("pipe.png")
    monkeypatch.setattr(images, "MAX_BYTES", 8)
    for text, complaint in [("./z.png", "not a file"), ("./pipe.png", "not a file"), ("a.png a.png", "too large")]:
        with pytest.raises(StartupError, match=complaint):
            take(text)
