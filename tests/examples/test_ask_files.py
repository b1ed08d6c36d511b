"""Runs examples/ask_files.py with a trained embedder and reranker. The chat model's answer is scripted."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.servers import in_process

EXAMPLE = Path(__file__).parents[2] / "examples/ask_files.py"
ENCODERS = {
    "embedding_model": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank_model": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
HISTORY = "The house was built in 1931, and its roof was renewed in 2004. " * 3
BOILER = "The boiler's pressure should be 1.5 bar."


@pytest.fixture(scope="module")
def server(tiny):
    with in_process(tiny(), **ENCODERS) as server:
        yield server


def ask(server, folder, question):
    command = [sys.executable, EXAMPLE, folder, question, "--url", server.url]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_each_sentence_cites_its_file_and_line_or_says_that_it_has_no_source(server, script, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/house.md").write_bytes(f"\ufeff{HISTORY}\r\n\r\n{BOILER}\x1b\r\n".encode())
    (tmp_path / ".hidden.md").write_text("Keep the boiler at a pressure of 1.5 bar.")
    for name, text in {
        "cat": "The cat eats twice a day.",
        "bins": "Bins go out on Tuesday.",
        "car": "Tyres: 33.",
    }.items():
        (tmp_path / f"{name}.txt").write_text(text)
    script.say(server.served, "Keep the boiler at a pressure of 1.5 bar. Paris is in France.")
    assert ask(server, tmp_path, "What pressure should the boiler have?").stdout.splitlines() == [
        "Keep the boiler at a pressure of 1.5 bar. [1] Paris is in France. [no source]",
        "",
        f"[1] home/house.md:3: {BOILER} ",
    ]


def test_a_folder_with_no_text_is_an_error_that_says_so(server, tmp_path):
    done = ask(server, tmp_path, "Anything?")
    assert done.returncode == 1 and "is not a folder with text" in done.stderr
