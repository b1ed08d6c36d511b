"""Decoding speed on real prompts, each seen once, at every server's default sampling.

PROMPTS has a JSON object on each line, with a `kind` and a list of `turns`, as Spec-Bench's questions have. Start
warmlm with an empty --cache-dir, since its drafter learns. The first server is compared with each of the others.
All of them run at once and fill their prefix caches, so bound those to fit the machine.
"""

import json
import statistics
from collections import Counter, defaultdict
from pathlib import Path

from harness import Reply, Server, parser_for, running


def converse(server: Server, turns: list[str], tokens: int) -> list[Reply]:
    messages: list[dict[str, str]] = []
    replies = []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        replies.append(server.chat(messages, tokens))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


def tokens_a_second(replies: list[Reply]) -> float:
    tokens = sum(reply.usage["completion_tokens"] - 1 for reply in replies)
    return tokens / sum(reply.ended - reply.times[0] for reply in replies)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=256, help="the most of a reply")
    parser.add_argument("--turns", type=int, default=2, help="the most of a prompt")
    parser.add_argument("--time-every", type=int, default=1, help="time only every nth prompt of each kind")
    arguments = parser.parse_args()
    servers: list[Server] = arguments.servers
    replies: dict[str, dict[str, list[Reply]]] = defaultdict(lambda: defaultdict(list))
    seen: Counter[str] = Counter()
    with running(servers):
        for case in map(json.loads, arguments.prompts.read_text().splitlines()):
            kind = case["kind"]
            seen[kind] += 1
            turns = case["turns"][: arguments.turns]
            if seen[kind] % arguments.time_every:
                converse(servers[0], turns, arguments.tokens)  # untimed, for its drafter to learn from
                continue
            for server in servers:
                replies[kind][server.name] += converse(server, turns, arguments.tokens)

    speeds = {kind: [tokens_a_second(each[server.name]) for server in servers] for kind, each in replies.items()}
    speeds["geometric mean"] = [statistics.geometric_mean(column) for column in zip(*speeds.values(), strict=True)]
    print("| Tokens a second | " + " | ".join(server.name for server in servers) + " | first / others |")
    for kind, row in speeds.items():
        ratios = ", ".join(f"{row[0] / other:.2f}" for other in row[1:])
        print(f"| {kind} | {' | '.join(f'{speed:.1f}' for speed in row)} | {ratios} |")


if __name__ == "__main__":
    main()
