"""What the block cache gains a masked-diffusion model: tokens a second with it and without."""

import statistics
import time

from harness import parser_for, running, words


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--reply", type=int, default=64, help="tokens, in blocks of 32")
    arguments = parser.parse_args()
    with running(arguments.servers):
        for server in arguments.servers:
            prompt = server.post("/tokenize", prompt=words(arguments.prompt))["tokens"][: arguments.prompt]
            speeds: dict[bool, list[float]] = {True: [], False: []}
            for cached in [True, False] * arguments.rounds:
                started = time.perf_counter()
                reply = server.complete(prompt, arguments.reply, block_length=32, block_cache=cached)
                speeds[cached].append(reply.usage["completion_tokens"] / (time.perf_counter() - started))
            fast, slow = map(statistics.median, speeds.values())
            print(
                f"{server.name}, prompt {reply.usage['prompt_tokens']}: {fast:.1f} and {slow:.1f}; {fast / slow:.1f}x"
            )


if __name__ == "__main__":
    main()
