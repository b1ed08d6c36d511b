"""Measures the time to the first token for a new 1024 x 768 image at full detail, beside peers in one run."""

import argparse
import base64
import io
import json
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from PIL import Image

import warmlm

QUESTION = "What is in this picture?"


def picture(number: int, size: tuple[int, int] = (1024, 768)) -> str:
    """Return a PNG in base64. Each number gives other pixels in every tile, so that no cache helps."""
    file = io.BytesIO()
    Image.effect_mandelbrot(size, (-2 - number / 10, -1.2, 1, 1.2), 100).convert("RGB").save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def ask_server(url: str, png: str) -> None:
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}
    message = {"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}
    body = json.dumps({"messages": [message], "max_tokens": 1, "temperature": 0}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    urllib.request.urlopen(request).read()


def ask_process(process: subprocess.Popen[str], png: str) -> None:
    print(png, file=process.stdin, flush=True)
    if not process.stdout.readline():
        raise SystemExit("the transformers process ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--quantize", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has torch and transformers")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="for transformers")
    parser.add_argument("--server", metavar="URL", help="a running peer with the same model, such as llama-server")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        model = stack.enter_context(warmlm.Model(arguments.model, quantize=arguments.quantize, cache_disk=0))
        sides: dict[str, Callable[[str], None]] = {"warmlm": partial(ask_server, model.serve(port=0))}
        for dtype in arguments.dtypes if arguments.torch else ():
            script = Path(__file__).with_name("vision_transformers.py")
            command = [arguments.torch, script, arguments.model, dtype, QUESTION]
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            process.stdout.readline()  # it has loaded
            sides[f"transformers, {dtype}"] = partial(ask_process, process)
        if arguments.server:
            sides[arguments.server] = partial(ask_server, arguments.server)

        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(arguments.rounds):
            png = picture(number)
            for name, ask in sides.items():
                started = time.perf_counter()
                ask(png)
                seconds[name].append(time.perf_counter() - started)
    ours = statistics.median(seconds["warmlm"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name}: {median:.2f} s, {median / ours:.2f}x ours ({', '.join(f'{each:.2f}' for each in times)})")


if __name__ == "__main__":
    main()
