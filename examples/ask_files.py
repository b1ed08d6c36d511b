"""Answers a question from a folder of text files, and cites the passages that it used. docs/documents.md explains it.

Usage: python ask_files.py FOLDER QUESTION [--url URL]
"""

import argparse
import json
import os
import re
import sys
import textwrap
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

SUFFIXES = (".md", ".rst", ".txt")
PASSAGE_CHARACTERS = 600  # well within the 256 tokens of a small embedding model
SENTENCE_END = re.compile(r"(?<=\w{3}[.!?])\s+")  # but not after a short word, such as Dr.
MAX_PASSAGES = 20_000
EMBEDDING_BATCH = 64
CANDIDATES = 20  # the nearest passages, which go to the reranker
SOURCES = 3  # the best of those, which go to the chat model
MAX_ANSWER_TOKENS = 400
TIMEOUT_SECONDS = 600
MIN_CITED_SCORE = 0.0  # for a reranker that gives logits, as ms-marco's does; make it 0.5 for probabilities
INSTRUCTION = "Answer the question in a sentence or two, from the notes alone. If they don't have the answer, say so."


@dataclass(frozen=True)
class Passage:
    place: str  # such as notes/boiler.md:12
    text: str


def read_passages(folder: Path) -> Iterator[Passage]:
    """Split each file at its blank lines, and split a long paragraph again."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if is_hidden or path.suffix.lower() not in SUFFIXES or not path.is_file():
            continue
        text, first_line = "", 0
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
        for number, line in enumerate(lines, 1):
            for piece in textwrap.wrap(line, PASSAGE_CHARACTERS) or [""]:
                ends_paragraph = not piece and len(text) > PASSAGE_CHARACTERS // 4  # A heading stays with its text.
                if text and (ends_paragraph or len(text) + len(piece) > PASSAGE_CHARACTERS):
                    yield Passage(f"{name}:{first_line}", text.strip())
                    text = ""
                if piece:
                    first_line = first_line if text else number
                    text += piece + "\n"
        if text:
            yield Passage(f"{name}:{first_line}", text.strip())


def post(url: str, **body: object) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('WARMLM_API_KEY', '')}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} refused the request: {error.read().decode(errors='replace')}")


def embed(url: str, texts: list[str]) -> Iterator[list[float]]:
    """Ollama's route gives vectors of length 1, so a dot product is a cosine."""
    for start in range(0, len(texts), EMBEDDING_BATCH):
        yield from post(f"{url}/api/embed", input=texts[start : start + EMBEDDING_BATCH])["embeddings"]


def retrieve(url: str, question: str, passages: list[Passage]) -> list[Passage]:
    """Find the passages whose embeddings are nearest the question's, and have the reranker pick the best of them."""
    (query,) = embed(url, [question])
    vectors = embed(url, [passage.text for passage in passages])
    cosines = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
    nearest = sorted(range(len(passages)), key=lambda index: -cosines[index])[:CANDIDATES]
    ranked = rerank(url, question, [passages[index] for index in nearest])
    return [passage for passage, _ in ranked[:SOURCES]]


def rerank(url: str, query: str, passages: list[Passage]) -> list[tuple[Passage, float]]:
    """Return the passages with their scores, the best first."""
    ranked = post(f"{url}/v1/rerank", query=query, documents=[passage.text for passage in passages])
    return [(passages[result["index"]], result["relevance_score"]) for result in ranked["results"]]


def answer(url: str, question: str, sources: list[Passage]) -> str:
    notes = "\n\n".join(source.text for source in sources)
    prompt = f"Notes:\n\n{notes}\n\nQuestion: {question}"
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": prompt}]
    options = {"temperature": 0, "max_tokens": MAX_ANSWER_TOKENS, "enable_thinking": False}
    (reply,) = post(f"{url}/v1/chat/completions", messages=messages, **options)["choices"]
    if reply["finish_reason"] != "stop":
        sys.exit(f"the answer ran past {MAX_ANSWER_TOKENS} tokens; ask a narrower question")
    return str(reply["message"]["content"]).strip()


def with_citations(url: str, text: str, sources: list[Passage]) -> list[str]:
    """Return the answer with a number after each sentence, and then the passage of each number.

    The reranker matches each sentence to a passage. Small chat models, when asked to cite, often name the wrong one.
    """
    numbers: dict[Passage, int] = {}
    sentences = []
    for sentence in SENTENCE_END.split(text):
        source, score = rerank(url, sentence, sources)[0]
        mark = numbers.setdefault(source, len(numbers) + 1) if score > MIN_CITED_SCORE else "no source"
        sentences.append(f"{sentence} [{mark}]")
    return [" ".join(sentences), "", *(f"[{number}] {each.place}: {each.text}" for each, number in numbers.items())]


def show(text: str) -> None:
    """Print text on one line, without the control characters that a file or a model could send to the terminal."""
    print("".join(char if char.isprintable() else " " for char in text))


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question from a folder of text files, with citations.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8080", help="the server's address, without /v1")
    arguments = parser.parse_args()
    if not arguments.question.strip():
        sys.exit("the question is empty")
    passages = list(islice(read_passages(arguments.folder), MAX_PASSAGES + 1))
    if not passages:
        sys.exit(f"{arguments.folder} is not a folder with text in {', '.join(SUFFIXES)} files")
    if len(passages) > MAX_PASSAGES:
        sys.exit(f"{arguments.folder} has more than {MAX_PASSAGES} passages; choose a smaller folder")

    url = arguments.url.rstrip("/")
    sources = retrieve(url, arguments.question, passages)
    text = answer(url, arguments.question, sources)
    for line in with_citations(url, text, sources):
        show(line)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"failed: {error}")
