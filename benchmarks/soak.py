"""Mixed requests with disconnects, printing the server's memory, descriptors and threads as they go.

The server should have --embedding-model, and a small --cache-memory, so that its cache is soon full.
"""

import json
import os
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import Server, parser_for, running, words

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def one_request(dice: random.Random) -> tuple[str, dict[str, Any]]:
    text, cap = words(dice.randint(1, 24)), dice.randint(1, 8)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": cap, "stream": dice.random() < 0.6}
    return dice.choice(
        [
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"n": 2, "logprobs": True, "frequency_penalty": 1}),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_schema", "schema": SCHEMA}}),
            ("/v1/chat/completions", chat | {"max_tokens": "ten"}),
            ("/v1/messages", chat),
            ("/v1/messages", chat | {"tools": [{"name": "check", "input_schema": SCHEMA}]}),
            ("/v1/responses", {"input": text, "max_output_tokens": cap, "stream": chat["stream"]}),
            ("/v1/completions", {"prompt": text, "max_tokens": cap, "stream": chat["stream"]}),
            ("/v1/embeddings", {"input": [text, words(5)]}),
            ("/tokenize", {"prompt": text}),
        ]
    )


def send(server: Server, number: int) -> str:
    dice, (host, _, port) = random.Random(number), server.address.rpartition(":")
    path, body = one_request(dice)
    leaves = dice.choice(["in mid-request", "before the end", *[""] * 8])
    data = json.dumps(body | ({"max_tokens": 4000, "ignore_eos": True} if leaves else {})).encode()
    request = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection((host, int(port)), 120) as sock:
        sock.sendall(request.encode() + (data[:-5] if leaves == "in mid-request" else data))
        if leaves:
            time.sleep(dice.random() / 10)
            return f"left {leaves}"
        reply = sock.makefile("rb").read()
    status = reply[9:12].decode()
    return "error in a stream" if status == "200" and b'"error":{' in reply else status


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    arguments = parser.parse_args()
    server, outcomes = arguments.servers[0], Counter[str]()
    with running([server]), ThreadPoolExecutor(8) as pool:
        assert server.process, "the server must be given as a command"
        print("| Requests | Resident MB | Descriptors | Threads |")
        for done in range(0, arguments.requests, step := arguments.requests // 10):
            outcomes.update(pool.map(lambda number: send(server, number), range(done, done + step)))
            time.sleep(2.5)  # closed connections linger
            files, memory = len(os.listdir(f"/proc/{server.process.pid}/fd")), server.proc_field("status", "VmRSS")
            print(
                f"| {done + step} | {memory / 1024:.0f} | {files} | {server.proc_field('status', 'Threads')} |",
                flush=True,
            )
    print(dict(outcomes))


if __name__ == "__main__":
    main()
