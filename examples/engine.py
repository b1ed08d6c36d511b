"""A small outside engine for `warmlm serve MODEL --sock PATH`: greedy decoding with plain mlx-lm.

Usage: python engine.py MODEL PATH
"""

import json
import socketserver
import sys
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
from mlx_lm import load, stream_generate


class Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        if not (line := self.rfile.readline()):
            return  # warmlm's /health connects and says nothing
        request = json.loads(line)
        steps = list(stream_generate(model, tokenizer, request["tokens"], max_tokens=request["max_tokens"]))
        reply = {
            "output": [step.token for step in steps],
            "prefill_tps": steps[-1].prompt_tps,
            "decode_tps": steps[-1].generation_tps,
        }
        with suppress(BrokenPipeError):  # the client left
            self.wfile.write(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    name, path = sys.argv[1:]
    if mx.default_device() == mx.cpu:
        mx.disable_compile()  # it would need a C++ compiler
    model, tokenizer = load(name)
    if Path(path).is_socket():
        Path(path).unlink()
    socketserver.UnixStreamServer(path, Handler).serve_forever()
