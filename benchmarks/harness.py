"""What the benchmarks share: servers to drive, a streaming client that keeps the time, and a table."""

import argparse
import http.client
import json
import random
import shlex
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

# Each is one token in SmolLM2's vocabulary, with its leading space.
WORDS = "time year people way day man thing woman life child world school state family student group country".split()  # noqa: SIM905


def words(count: int) -> str:
    return "".join(f" {word}" for word in random.choices(WORDS, k=count))


@dataclass(frozen=True)
class Reply:
    text: str
    started: float
    times: list[float]  # of each piece of text
    usage: dict[str, Any]
    finish_reason: str | None
    ended: float

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.started

    @property
    def decode_tps(self) -> float:
        return (self.usage["completion_tokens"] - 1) / (self.times[-1] - self.times[0])

    @property
    def prefilled(self) -> int:
        return self.usage["prompt_tokens"] - self.usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)


class Server:
    """Given as NAME=URL, or as NAME=COMMAND with {port} in it, which we then start and stop."""

    def __init__(self, spec: str) -> None:
        self.name, _, target = spec.partition("=")
        self.command = None if target.startswith("http://") else target
        self.address = urlsplit(target).netloc
        self.process: subprocess.Popen[bytes] | None = None

    def launch(self) -> None:
        assert self.command, f"{self.name} must be given as a command for this measurement"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        arguments = shlex.split(self.command.replace("{port}", str(port)))
        self.process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_for_health(self, wanted: Callable[[int], bool] = lambda status: status == 200) -> None:
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline and not (self.process and self.process.poll() is not None):
            with suppress(OSError), self._request("GET", "/health") as response:
                if wanted(response.status):
                    return
            time.sleep(0.005)
        raise SystemExit(f"{self.name} did not start")

    def start(self) -> None:
        if self.command:
            self.launch()
        self.wait_for_health()

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait(60)

    def proc_field(self, file: str, name: str) -> int:
        """A number from the server's /proc/PID/status or /proc/PID/io."""
        assert self.process, f"{self.name} must be given as a command for this measurement"
        lines = Path(f"/proc/{self.process.pid}/{file}").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))

    def complete(self, prompt: str | list[int], tokens: int, **options: Any) -> Reply:
        return self.stream("/v1/completions", prompt=prompt, max_tokens=tokens, ignore_eos=True, **options)

    def chat(self, messages: list[dict[str, str]], tokens: int, **options: Any) -> Reply:
        return self.stream("/v1/chat/completions", messages=messages, max_tokens=tokens, **options)

    def post(self, path: str, **body: Any) -> Any:
        with self._request("POST", path, json.dumps(body)) as response:
            if response.status != 200:
                raise RuntimeError(f"{self.name}: {response.status} {response.read().decode()}")
            return json.load(response)

    def stream(self, path: str, **body: Any) -> Reply:
        body = {"stream": True, "stream_options": {"include_usage": True}, **body}
        started, text, times, usage, reason = time.perf_counter(), "", [], {}, None
        with self._request("POST", path, json.dumps(body)) as response:
            if response.status != 200:
                raise RuntimeError(f"{self.name}: {response.status} {response.read().decode()}")
            for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                usage = chunk.get("usage") or usage
                if "error" in chunk:
                    raise RuntimeError(f"{self.name}: {chunk['error']}")
                for choice in chunk["choices"]:
                    reason = choice.get("finish_reason") or reason
                    if piece := choice.get("text") or choice.get("delta", {}).get("content"):
                        text += piece
                        times.append(time.perf_counter())
        return Reply(text, started, times or [time.perf_counter()], usage, reason, time.perf_counter())

    @contextmanager
    def _request(self, method: str, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        link = http.client.HTTPConnection(self.address, timeout=1800)
        try:
            link.request(method, path, body, {"Content-Type": "application/json"})
            yield link.getresponse()
        finally:
            link.close()


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", type=Server, help="NAME=URL, or NAME=COMMAND with {port} in it")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


@contextmanager
def running(
    servers: list[Server], warm_up: Callable[[Server], object] = lambda server: server.complete("Hello", 2)
) -> Iterator[None]:
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.stop)
            server.start()
            warm_up(server)
        yield


def interleave(servers: list[Server], rounds: int, measure: Callable[[Server], dict[str, float]]) -> None:
    """The servers take turns, and swap order each round. Prints each figure's median and range."""
    results: dict[str, dict[str, list[float]]] = {}
    for number in range(rounds):
        for server in servers[:: -1 if number % 2 else 1]:
            for label, value in measure(server).items():
                results.setdefault(label, {each.name: [] for each in servers})[server.name].append(value)
    print("| | " + " | ".join(server.name for server in servers) + " | first / others |")
    for label, by_server in results.items():
        medians = [statistics.median(values) for values in by_server.values()]
        cells = [f"{statistics.median(each):.1f} ({min(each):.1f}-{max(each):.1f})" for each in by_server.values()]
        ratios = ", ".join(f"{medians[0] / other:.2f}" for other in medians[1:] if other)
        print(f"| {label} | {' | '.join(cells)} | {ratios} |", flush=True)
