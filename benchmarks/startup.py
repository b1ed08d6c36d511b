"""Time from launch to /health and to the first answer, and memory once idle. Servers must be given as commands."""

import time

from harness import Server, interleave, parser_for


def launch(server: Server, idle: float) -> dict[str, float]:
    started = time.perf_counter()
    server.launch()
    try:
        server.wait_for_health(lambda status: True)
        figures = {"launch to any answer from /health, ms": 1000 * (time.perf_counter() - started)}
        server.wait_for_health()  # llama-server refuses a request while it loads
        server.chat([{"role": "user", "content": "Hello"}], 8)
        figures["launch to the end of a first answer, ms"] = 1000 * (time.perf_counter() - started)
        time.sleep(idle)
        fields = {"resident when idle, MB": "VmRSS", "anonymous memory, MB": "RssAnon"}
        return figures | {label: server.proc_field("status", name) * 1024 / 1e6 for label, name in fields.items()}
    finally:
        server.stop()


def cycles(model: str) -> None:
    import warmlm
    from warmlm.machine import resident_bytes

    for cycle in range(1, 21):
        with warmlm.Model(model) as opened:
            opened.chat("Hello", max_tokens=8)
        if cycle in (1, 2, 10, 20):
            print(f"| resident after load and release {cycle}, MB | {resident_bytes()[0] / 1e6:.1f} |")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--idle", type=float, default=2, help="seconds to wait before reading the memory")
    parser.add_argument("--cycles", metavar="MODEL", help="also load and release this model twenty times")
    arguments = parser.parse_args()
    interleave(arguments.servers, arguments.rounds, lambda server: launch(server, arguments.idle))
    if arguments.cycles:
        cycles(arguments.cycles)


if __name__ == "__main__":
    main()
