"""Measures a server's peak resident memory, under the limit that a small machine gives it.

python benchmarks/small.py 512 "./135M-Q8_0.gguf" "HuggingFaceTB/SmolLM2-135M-Instruct --quantize 4"
"""

import argparse
import json
import random
import tempfile
import urllib.request

from harness import Server

_REPLY_TOKENS = 16


def peak_mib(command: str, tokens: int) -> tuple[int, int]:
    """Return the context, and the most that was resident from the launch to the end of a prompt of up to `tokens`."""
    server = Server(f"warmlm={command} --port {{port}}")
    try:
        server.start()
        with urllib.request.urlopen(f"http://{server.address}/v1/models") as response:
            (model,) = json.load(response)["data"]
        context = model["max_model_len"]
        length = min(tokens, context - _REPLY_TOKENS - 1)
        if "embeddings" in model["capabilities"]:
            server.post("/v1/embeddings", input=[" time" * length] * 32, truncate=True)
        else:
            server.complete(random.choices(range(1000, 9000), k=length), _REPLY_TOKENS)
        return context, server.proc_field("status", "VmHWM") // 1024
    finally:
        server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("machine", type=int, help="its memory in MiB, of which the default limit is nine tenths")
    parser.add_argument("models", nargs="+", help="each a model with its flags")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=2**20, help="of the long prompt (the whole context)")
    arguments = parser.parse_args()
    flags = f"--memory-limit {arguments.machine * 9 // 10}M --threads {arguments.threads}"
    print("| Model | Context | Peak of a first start, MiB | Peak with a long prompt, MiB |\n|---|---|---|---|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as cache:
            command = f"warmlm serve {model} {flags} --cache-dir {cache}"
            try:
                first_context, first = peak_mib(command, 32)
                context, full = peak_mib(command, arguments.tokens)
            except SystemExit:
                print(f"| {model} | Is refused | | |", flush=True)
            else:
                print(f"| {model} | {first_context}, then {context} | {first} | {full} |", flush=True)


if __name__ == "__main__":
    main()
