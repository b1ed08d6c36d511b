"""Times each feature through HTTP and the Python API, on a small and a large input, beside its peers.

python benchmarks/features.py FOLDER --llama-server PATH

Every side samples as it does by default, and sees each input once. onnxruntime must be installed. FOLDER has:

    embed.gguf, embed.onnx      all-MiniLM-L6-v2
    rerank.gguf, rerank.onnx    ms-marco-MiniLM-L6-v2
    vision.gguf, mmproj.gguf    SmolVLM-256M-Instruct, in F16
    chat.gguf                   SmolLM2-135M-Instruct, in Q8_0
    adapter/, adapter.gguf      a LoRA adapter for it, as PEFT writes it and converted
    large.gguf                  SmolLM2-1.7B-Instruct, in Q4_K_M
"""

import argparse
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
from harness import Server
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from vision import picture

import warmlm

MANUAL = " ".join(" ".join(topics.values()).split())
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUERY = "How is an exception caught?"
REPLY_TOKENS = 64


class Side:
    """One way to get the work done. It gives out the same texts as every other side, each once."""

    def __init__(self, name: str, *processes: int) -> None:
        self.name = name
        self.processes = processes or (os.getpid(),)
        self.numbers = count()
        self._read = 0

    def text(self, characters: int) -> str:
        start = self._read % (len(MANUAL) - characters)
        self._read += characters
        return f"{next(self.numbers)}. {MANUAL[start : start + characters]}"

    def cpu_seconds(self) -> float:
        stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self.processes)
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


class Http(Side):
    def __init__(self, server: Server, *others: int) -> None:
        parents = (server.process.pid, *others)
        lists = (path.read_text() for pid in parents for path in Path(f"/proc/{pid}/task").glob("*/children"))
        super().__init__(server.name, *parents, *map(int, " ".join(lists).split()))  # a rank is a child process
        self._post = server.post

    def embed(self, texts: list[str]) -> None:
        self._post("/v1/embeddings", input=texts, encoding_format="base64")  # as OpenAI's client asks

    def rerank(self, documents: list[str]) -> None:
        self._post("/v1/rerank", query=QUERY, documents=documents)

    def chat(self, content: Any, **options: Any) -> tuple[int, int]:
        usage = self._post("/v1/chat/completions", messages=[{"role": "user", "content": content}], **options)["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"]


class Library(Side):
    def __init__(self, model: warmlm.Model) -> None:
        super().__init__("Python")
        self.embed = model.embed
        self.rerank = partial(model.rerank, QUERY)
        self._chat = model.chat

    def chat(self, content: Any, **options: Any) -> tuple[int, int]:
        reply = self._chat([{"role": "user", "content": content}], **options)
        return reply.prompt_tokens, reply.completion_tokens


class Onnx(Side):
    """In this process, so it pays for no HTTP. It batches by length, as sentence-transformers does."""

    def __init__(self, file: Path, model: str, threads: int) -> None:
        super().__init__("ONNX Runtime")
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(file, options)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.enable_padding()

    def _run(self, inputs: list[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(inputs), 8):
            encoded = self._tokenizer.encode_batch(inputs[start : start + 8])
            names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
            feed = {name: np.array([getattr(each, field) for each in encoded]) for name, field in names.items()}
            yield self._session.run(None, feed)[0], feed["attention_mask"]

    def embed(self, texts: list[str]) -> None:
        for hidden, mask in self._run(sorted(texts, key=len)):
            pooled = (hidden * mask[..., None].astype(np.float32)).sum(1)
            (pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).tolist()

    def rerank(self, documents: list[str]) -> None:
        list(self._run([(QUERY, document) for document in sorted(documents, key=len)]))


# Each of these does some work, and returns how much: texts, images or tokens.


def encode(method: str, requests: int, texts: int, characters: int, side: Side) -> int:
    for _ in range(requests):
        getattr(side, method)([side.text(characters) for _ in range(texts)])
    return requests * texts


def look(size: tuple[int, int], side: Side) -> int:
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture(next(side.numbers), size)}"}}
    side.chat([image, {"type": "text", "text": "What is in this picture?"}], max_tokens=1)
    return 1


def fill(fields: int, side: Side) -> int:
    kinds = ({"type": "string", "maxLength": 40}, {"type": "boolean"}, {"enum": ["low", "medium", "high"]})
    number = next(side.numbers)  # A new schema each time has to be compiled.
    properties = {f"field_{number}_{index}": kinds[index % len(kinds)] for index in range(fields)}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    output = {"type": "json_schema", "json_schema": {"name": "notes", "schema": schema}}
    return side.chat(f"{side.text(100)}\n\nTake notes as JSON.", response_format=output, max_tokens=256)[1]


def prefill(characters: int, side: Side) -> int:
    side.last_prompt = f"{side.text(characters)}\n\nExplain this."
    return side.chat(side.last_prompt, max_tokens=1)[0]


def decode_after_prefill(side: Side) -> int:
    return side.chat(side.last_prompt, max_tokens=REPLY_TOKENS, ignore_eos=True)[1]


def answer(clients: int, characters: int, side: Side) -> int:
    prompts = [f"{side.text(characters)}\n\nExplain this." for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        replies = pool.map(partial(side.chat, max_tokens=REPLY_TOKENS, ignore_eos=True), prompts)
        return sum(tokens for _, tokens in replies)


def prefill_and_decode(label: str, characters: int) -> dict[str, Callable[[Side], int]]:
    return {f"{label}: prefill, tokens": partial(prefill, characters), f"{label}: decode, tokens": decode_after_prefill}


WORK: dict[str, dict[str, Callable[[Side], int]]] = {
    "embed": {
        "one sentence a request, texts": partial(encode, "embed", 100, 1, 60),
        "64 passages a request, texts": partial(encode, "embed", 1, 64, 500),
    },
    "rerank": {
        "4 sentences a request, texts": partial(encode, "rerank", 25, 4, 60),
        "64 passages a request, texts": partial(encode, "rerank", 1, 64, 500),
    },
    "image": {"512 x 128, images": partial(look, (512, 128)), "1024 x 768, images": partial(look, (1024, 768))},
    "schema": {"6 fields, tokens": partial(fill, 6), "60 fields, tokens": partial(fill, 60)},
    "adapter": prefill_and_decode("short", 400) | prefill_and_decode("long", 4000),
    "depth": prefill_and_decode("about 500", 2000) | prefill_and_decode("about 8,000", 35_500),
    "clients": {
        "8, short prompts, tokens": partial(answer, 8, 100),
        "8, long prompts, tokens": partial(answer, 8, 2000),
    },
    "ranks": prefill_and_decode("short", 200) | prefill_and_decode("long", 2000),
}
_ONE_ROUND = ("image", "depth", "ranks")


@contextmanager
def serving(name: str, command: str, *others: int) -> Iterator[Http]:
    server = Server(f"{name}={command} --port {{port}}")
    try:
        server.start()
        yield Http(server, *others)
    finally:
        server.stop()


@contextmanager
def two_ranks(flags: str) -> Iterator[Http]:
    """Each rank has one thread."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["warmlm", "worker", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        try:
            worker.stderr.readline()  # It is listening.
            with serving("HTTP", f"warmlm serve {flags} --threads 1 --workers 127.0.0.1:{port}", worker.pid) as side:
                yield side
        finally:
            worker.terminate()


def open_sides(feature: str, arguments: argparse.Namespace, stack: ExitStack) -> list[Side]:
    files, threads = arguments.folder, arguments.threads
    cache = stack.enter_context(tempfile.TemporaryDirectory())
    encoder = "-b 4096 -ub 4096 -c 4096 -np 8"
    model, options, peer_flags = {
        "embed": (EMBEDDER, {}, f"-m {files}/embed.gguf --embeddings {encoder}"),
        "rerank": (RERANKER, {}, f"-m {files}/rerank.gguf --reranking {encoder}"),
        "image": (VISION, {}, f"-m {files}/vision.gguf --mmproj {files}/mmproj.gguf"),
        "adapter": (
            CHAT,
            {"adapter": files / "adapter", "quantize": 8, "quantize_effort": "none"},
            f"-m {files}/chat.gguf --lora {files}/adapter.gguf",
        ),
        "clients": (files / "chat.gguf", {}, f"-m {files}/chat.gguf -np 8 -c 16384"),
        "ranks": (LARGE, {"quantize": 4, "quantize_effort": "none"}, f"-m {files}/large.gguf -c 2048"),
    }.get(feature, (files / "chat.gguf", {}, f"-m {files}/chat.gguf"))
    flags = " ".join([str(model), *(f"--{name.replace('_', '-')} {value}" for name, value in options.items())])
    if feature == "ranks":  # The Python API has no ranks. The peer is one process on as many cores.
        sides = [stack.enter_context(two_ranks(f"{flags} --cache-dir {cache}"))]
    else:
        sides = [
            stack.enter_context(serving("HTTP", f"warmlm serve {flags} --threads {threads} --cache-dir {cache}/http")),
            Library(stack.enter_context(warmlm.Model(model, threads=threads, cache_dir=f"{cache}/python", **options))),
        ]
    sides.append(stack.enter_context(serving("llama-server", f"{arguments.llama_server} {peer_flags} -t {threads}")))
    if feature in ("embed", "rerank"):
        sides.append(Onnx(files / f"{feature}.onnx", model, threads))
    for side in sides:
        encode(feature, 3, 2, 60, side) if feature in ("embed", "rerank") else side.chat("Hello", max_tokens=8)
    return sides


def measure(feature: str, sides: list[Side], arguments: argparse.Namespace) -> None:
    rates = {label: {side.name: [] for side in sides} for label in WORK[feature]}
    for number in range(1 if feature in _ONE_ROUND else arguments.rounds):
        for side in sides[:: -1 if number % 2 else 1]:
            clock = side.cpu_seconds if arguments.cpu_time else time.perf_counter
            for label, work in WORK[feature].items():
                time.sleep(0.2)  # the last side's threads spin for a while
                started = clock()
                rates[label][side.name].append(work(side) / (clock() - started))
    for label, by_side in rates.items():
        medians = {name: statistics.median(values) for name, values in by_side.items()}
        peer = max(medians.get(name, 0) for name in ("llama-server", "ONNX Runtime"))
        cells = [f"{medians[name]:.4g}" if name in medians else "" for name in COLUMNS]
        ratios = " / ".join(f"{medians[name] / peer:.2f}" for name in COLUMNS[:2] if name in medians)
        print(f"| {feature} | {label}/s | {' | '.join(cells)} | {ratios} |", flush=True)


COLUMNS = ("HTTP", "Python", "llama-server", "ONNX Runtime")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--features", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use it with --threads 1")
    arguments = parser.parse_args()
    print(f"| Feature | Input | {' | '.join(COLUMNS)} | Ratio to the quicker peer |\n{'|---' * 7}|")
    for feature in arguments.features:
        with ExitStack() as stack:
            measure(feature, open_sides(feature, arguments, stack), arguments)


if __name__ == "__main__":
    main()
