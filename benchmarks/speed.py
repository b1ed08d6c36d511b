"""Prefill and decode speed of any OpenAI-style servers, timed at the client. docs/performance.md has the method."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise

from harness import WORDS, Server, interleave, parser_for, running, words

QUESTIONS = (
    "Explain how a bicycle stays upright.",
    "Tell a short story about a lighthouse keeper.",
    "What should I think about before adopting a dog?",
)


def prefill(server: Server, tokens: int) -> dict[str, float]:
    reply = server.complete(words(tokens), 1)
    return {f"prefill {tokens}, tokens/s": reply.prefilled / reply.first_token_seconds}


@cache
def _document(tokens: int) -> str:
    return words(tokens)


def decode(server: Server, depth: int) -> dict[str, float]:
    reply = server.complete(_document(depth) + "\n\nOnce upon a time,", 64)
    return {f"decode at depth {depth}, tokens/s": reply.decode_tps}


def clients(server: Server, count: int) -> dict[str, float]:
    with ThreadPoolExecutor(count) as pool:
        replies = list(pool.map(lambda _: server.complete(f"A story of{words(3)}:", 64), range(count)))
    seconds = max(reply.times[-1] for reply in replies) - min(reply.times[0] for reply in replies)
    tokens = sum(reply.usage["completion_tokens"] - 1 for reply in replies)
    return {f"decode with {count} clients, total tokens/s": tokens / seconds}


def chat(server: Server, tokens: int) -> dict[str, float]:
    replies = [server.chat([{"role": "user", "content": question}], tokens) for question in QUESTIONS]
    return {"free chat, tokens/s": statistics.harmonic_mean(reply.decode_tps for reply in replies)}


def rename(server: Server, lines: int) -> dict[str, float]:
    functions = [
        f'def count_{word}(records):\n    """Count the records about each {word}."""\n'
        f'    found = [record for record in records if record.kind == "{word}"]\n'
        f"    return {'scale(len(found))' if index % 4 == 1 else f'len(found) + {index * 7 % 10}'}\n\n"
        for index, word in enumerate(WORDS[: lines // 5])
    ]
    ask = f"```python\n{''.join(functions)}```\n\nRename `scale` to `adjust`, and return the whole file."
    reply = server.chat([{"role": "user", "content": ask}], 800)
    return {"file with a name changed, tokens/s": reply.decode_tps, "  its lines": reply.text.count("\n")}


def constrained(server: Server, tokens: int) -> dict[str, float]:
    item = {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
    }
    form = {
        "type": "json_schema",
        "json_schema": {"name": "pets", "schema": {"type": "array", "items": item, "minItems": 50}},
    }
    ask = [{"role": "user", "content": "List fifty pets with their names and ages, as JSON."}]
    return {
        "free decode, tokens/s": server.chat(ask, tokens, ignore_eos=True).decode_tps,
        "decode under a schema, tokens/s": server.chat(ask, tokens, response_format=form).decode_tps,
    }


def pause(server: Server, tokens: int) -> dict[str, float]:
    usual = 1 / server.complete("Once upon a time,", 32).decode_tps
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(server.complete, "Once upon a time,", tokens // 8)
        time.sleep(10 * usual)
        prompt = server.complete(words(tokens), 1)
        times = stream.result().times
    assert times[-1] > prompt.times[0], "the stream ended before the prefill did"
    return {f"longest pause in a prefill of {tokens}, steps": max(b - a for a, b in pairwise(times)) / usual}


def memory(server: Server, _: int) -> dict[str, float]:
    names = {"resident, MB": "VmRSS", "peak resident, MB": "VmHWM"}
    return {label: server.proc_field("status", name) * 1024 / 1e6 for label, name in names.items()}


def bandwidth(server: Server, threads: int) -> dict[str, float]:
    """Taken in turn with decoding, since neighbours on a shared host move both."""
    from warmlm.cli.benchmark import cpu_bandwidth

    return {**decode(server, 0), "memory bandwidth, GB/s": cpu_bandwidth(threads) / 1e9}


def main() -> None:
    measures = {
        each.__name__: each for each in (prefill, decode, clients, chat, rename, constrained, pause, memory, bandwidth)
    }
    parser = parser_for(__doc__)
    parser.add_argument("--measure", default="prefill:512,decode:0", help=f"NAME:SIZE,... of {', '.join(measures)}")
    arguments = parser.parse_args()
    with running(arguments.servers):
        for name, _, size in (each.partition(":") for each in arguments.measure.split(",")):
            measure = partial(lambda run, size, server: run(server, size), measures[name], int(size or 0))
            interleave(arguments.servers, arguments.rounds, measure)


if __name__ == "__main__":
    main()
