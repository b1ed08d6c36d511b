"""How much of a real coding agent's session is computed twice.

Each client, started by `warmlm launch`, goes through two user turns with an edit in each. The model is a tiny one
with SmolLM2's tokenizer, which is made to write a fixed session in the format of a real chat template.

    npm install --prefix ~/agents @openai/codex @anthropic-ai/claude-code opencode-ai
    PATH=~/agents/node_modules/.bin:$PATH python benchmarks/agents.py --template Qwen3.5-4B.jinja

The template must end turns with <|im_end|>. "New" tokens are those by which a prompt is longer than the one before
it and its reply. Requests without tools, such as for a title, are not part of the conversation and are not counted.
"""

import argparse
import http.client
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.scripted import Script
from support.servers import REAL_MODEL, in_process
from support.tiny import write_model

SOURCE = "def greet(name):\n    return 'Hello, ' + name\n"
HELPERS = "".join(f"\n\ndef times_{n}(value):\n    return value * {n}\n" for n in range(20))
EDITS = [("'Hello, ' + name", f"'Hi, ' + name{HELPERS.rstrip()}"), ("def greet(name):", "def greet(name: str):")]
REQUESTS = ["Make the greeting in app.py shorter, and add helpers.", "Now annotate its argument."]
THOUGHT = "The user wants a change in app.py. I should look at what is there, and then change no more than I must."
END = "<|im_end|>"

Call = tuple[str, dict[str, str]]


def codex_turn(path: Path, old: str, new: str) -> list[Call]:
    line = next(line for line in SOURCE.splitlines() if old in line)
    added = "".join(f"+{each}\n" for each in line.replace(old, new).splitlines())
    patch = f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{line}\n{added}*** End Patch"
    return [("exec_command", {"cmd": f"cat {path.name}"}), ("apply_patch", {"input": patch})]


def claude_turn(path: Path, old: str, new: str) -> list[Call]:
    edit = {"file_path": str(path), "old_string": old, "new_string": new}
    search = {"query": "select:NotebookEdit" if new.endswith(":") else "select:WebFetch"}
    return [("Read", {"file_path": str(path)}), ("ToolSearch", search), ("Edit", edit)]


def opencode_turn(path: Path, old: str, new: str) -> list[Call]:
    return [("read", {"filePath": str(path)}), ("edit", {"filePath": str(path), "oldString": old, "newString": new})]


@dataclass(frozen=True)
class Client:
    turn: Callable[[Path, str, str], list[Call]]
    first: str  # its arguments for the first user turn
    later: str


_CODEX = "-c analytics.enabled=false -c check_for_update_on_startup=false --disable plugins --disable apps"
CLIENTS = {
    "codex": Client(codex_turn, f"{_CODEX} -s workspace-write exec", f"{_CODEX} -s workspace-write exec resume --last"),
    "claude": Client(claude_turn, "--allowedTools=Edit -p", "--allowedTools=Edit --continue -p"),
    "opencode": Client(opencode_turn, "run", "run --continue"),
}
OFFLINE = dict.fromkeys(
    [
        "DISABLE_AUTOUPDATER",
        "DISABLE_TELEMETRY",
        "OPENCODE_PURE",
        "OPENCODE_DISABLE_AUTOUPDATE",
        "OPENCODE_DISABLE_MODELS_FETCH",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS",
        "OPENCODE_DISABLE_LSP_DOWNLOAD",
        "npm_config_offline",
    ],
    "1",
)


class Session(http.server.HTTPServer):
    """Stands between a client and warmlm. It takes one request at a time, scripts its reply, and keeps its usage."""

    def __init__(self, server, script: Script, record: Path | None) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.warmlm = server
        self.script = script
        self.record = record
        self.replies: list[str] = []
        self.usages: list[tuple[int, int, int]] = []  # prompt, cached and reply tokens
        self.refusals: list[str] = []
        self.requests = 0

    def exchange(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> http.client.HTTPResponse:
        counts = b'"tools"' in body and bool(json.loads(body)["tools"]) and "count_tokens" not in path
        self.script.say(self.warmlm.served, self.replies.pop(0) if counts and self.replies else "Greeting")
        response = self.warmlm.send(method, path, body or None, headers)
        self.requests += 1
        if self.record and body:
            (self.record / f"{self.requests:02}.json").write_bytes(body)
            (self.record / f"{self.requests:02}.reply").write_bytes(response.data)
        if response.status != 200 and body:
            self.refusals.append(f"{method} {path}: {response.status} {response.data.decode()[:300]}")
        elif counts:
            self.usages.append(read_usage(response.data.decode(), is_messages="/messages" in path))
        return response


class Relay(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = self.server.exchange(self.command, self.path, body, dict(self.headers))
        self.send_response(response.status)
        self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
        self.send_header("Content-Length", str(len(response.data)))
        self.end_headers()
        self.wfile.write(response.data)

    do_GET = do_HEAD = do_POST

    def log_message(self, *_: object) -> None:
        pass


def read_usage(stream: str, *, is_messages: bool) -> tuple[int, int, int]:
    def last(names: str) -> int:
        return int(re.findall(rf'"(?:{names})": ?(\d+)', stream)[-1])

    cached = last("cached_tokens|cache_read_input_tokens")
    prompt = last("prompt_tokens|input_tokens")
    if is_messages:  # its counts don't overlap
        prompt += cached + last("cache_creation_input_tokens")
    return prompt, cached, last("completion_tokens|output_tokens")


def write_scripted_model(folder: Path, template: str) -> Path:
    folder.mkdir()
    write_model(folder, "llama", vocab_size=49152, max_position_embeddings=131072, num_hidden_layers=1)
    shutil.copyfile(hf_hub_download(REAL_MODEL, "tokenizer.json"), folder / "tokenizer.json")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def as_written(tokenizer, content: str, call: Call | None = None) -> str:
    """Returns what a model that was trained on the template would write for a turn."""
    question = {"role": "user", "content": "Go."}
    turn = {"role": "assistant", "content": content, "reasoning_content": THOUGHT}
    if call:
        turn["tool_calls"] = [{"type": "function", "function": {"name": call[0], "arguments": call[1]}}]
    prompt = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([question, turn], tokenize=False)
    if not whole.startswith(prompt):
        raise SystemExit("the template's last turn does not begin as its generation prompt does")
    return whole.removeprefix(prompt).rpartition(END)[0]


def run_session(name: str, session: Session, tokenizer, home: Path) -> None:
    client = CLIENTS[name]
    path = home / "project" / "app.py"
    path.parent.mkdir(parents=True)
    path.write_text(SOURCE)
    subprocess.run(["git", "init", "-q"], cwd=path.parent, check=True)
    environment = {key: value for key, value in os.environ.items() if key in ("PATH", "PYTHONPATH")}
    environment |= {"HOME": str(home), **OFFLINE}
    launch = [sys.executable, "-m", "warmlm", "launch", name, "--port", str(session.server_port), "--"]
    for arguments, request, (old, new) in zip((client.first, client.later), REQUESTS, EDITS, strict=True):
        session.replies = [as_written(tokenizer, "One step more.", call) for call in client.turn(path, old, new)]
        session.replies.append(as_written(tokenizer, "I have made the change."))
        command = [*launch, *arguments.split(), request]
        streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        result = subprocess.run(command, cwd=path.parent, env=environment, timeout=600, **streams)
        if result.returncode or new not in path.read_text():
            print(f"{name} did not make its edit:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
            return


def report(name: str, session: Session) -> None:
    rows = []
    before = 0
    for prompt, cached, reply in session.usages:
        rows.append((max(0, prompt - before), prompt - cached))
        before = prompt + reply
    for refusal in session.refusals:
        print(f"{name} was refused: {refusal}")
    new = sum(row[0] for row in rows)
    prefilled = sum(row[1] for row in rows)
    steps = " ".join(f"{row[1]}/{row[0]}" for row in rows)
    print(f"{name}: {prefilled} tokens prefilled for {new} new, {prefilled / max(new, 1):.3f} times ({steps})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", default=list(CLIENTS))
    parser.add_argument("--template", type=Path, required=True, help="a real model's Jinja chat template")
    parser.add_argument("--record", type=Path, help="a folder for each request and its reply")
    arguments = parser.parse_args()
    # Codex won't set itself up in a home under /tmp.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, pytest.MonkeyPatch.context() as patches:
        model = write_scripted_model(Path(scratch, "scripted"), arguments.template.read_text())
        tokenizer = AutoTokenizer.from_pretrained(model)
        script = Script(patches)
        for name in arguments.clients:
            record = arguments.record and arguments.record / name
            if record:
                record.mkdir(parents=True, exist_ok=True)
            with in_process(model, cache_dir=Path(scratch)) as server, Session(server, script, record) as session:
                threading.Thread(target=session.serve_forever, daemon=True).start()
                run_session(name, session, tokenizer, Path(scratch, name))
                session.shutdown()
                report(name, session)


if __name__ == "__main__":
    main()
