"""What a long conversation costs on its next turn: tokens prefilled, and time to the first token."""

import statistics

from harness import Reply, Server, interleave, parser_for, running, words

TOKENS = 2000
QUESTION = "Which word was the most common one?"


class Chat:
    def __init__(self, server: Server, tokens: int = TOKENS) -> None:
        self.server = server
        self.messages = [{"role": "system", "content": f"Notes:{words(tokens)}"}]
        self.total = 0

    def turn(self, text: str, *, replacing_last: bool = False) -> Reply:
        if replacing_last:
            del self.messages[-2:]
        self.messages.append({"role": "user", "content": text})
        reply = self.server.chat(self.messages, 16)
        self.messages.append({"role": "assistant", "content": reply.text})
        self.new = reply.usage["prompt_tokens"] - self.total
        self.total = reply.usage["prompt_tokens"] + reply.usage["completion_tokens"]
        return reply


def one_conversation(server: Server) -> dict[str, float]:
    chat, figures = Chat(server), {}

    def record(label: str, reply: Reply, *, extends: bool = False) -> None:
        figures[f"{label}, ms"] = 1000 * reply.first_token_seconds
        if extends:
            figures[f"{label}, tokens prefilled beyond the new ones"] = reply.prefilled - chat.new

    record("cold", chat.turn("What are the notes about?"))
    record("next turn", chat.turn(QUESTION), extends=True)
    record("regenerate", chat.turn(QUESTION, replacing_last=True))
    record("edit", chat.turn("Which word was the rarest one?", replacing_last=True))
    server.stop()
    server.start()
    record("after a restart", chat.turn(QUESTION), extends=True)
    return figures


def interleaved(server: Server) -> dict[str, float]:
    chats = [Chat(server) for _ in range(16)]
    for chat in chats:
        chat.turn("What are the notes about?")
    replies = [chat.turn(QUESTION) for chat in chats]
    return {
        "16 interleaved, median ms": 1000 * statistics.median(reply.first_token_seconds for reply in replies),
        "16 interleaved, most tokens prefilled beyond the new ones": max(
            reply.prefilled - chat.new for reply, chat in zip(replies, chats, strict=True)
        ),
    }


def decode_after_prefill(server: Server) -> dict[str, float]:
    """A prompt's KV is still being written while its reply starts."""
    return {"decode after 500 new tokens, tokens/s": server.complete(words(500), 128).decode_tps}


def fifty_turns(server: Server) -> dict[str, float]:
    server.stop()
    server.start()
    chat, before = Chat(server, 100), server.proc_field("io", "write_bytes")
    for _ in range(50):
        chat.turn(f"And{words(10)}?")
    server.complete("Hello", 32)  # time for the last write
    return {
        "kB written in 50 turns, for each token": (server.proc_field("io", "write_bytes") - before) / chat.total / 1e3
    }


def main() -> None:
    measures = {each.__name__: each for each in (one_conversation, interleaved, decode_after_prefill, fifty_turns)}
    parser = parser_for(__doc__)
    parser.add_argument("--measure", default="one_conversation,interleaved", help=", ".join(measures))
    arguments = parser.parse_args()
    with running(arguments.servers):
        for name in arguments.measure.split(","):
            rounds = 1 if name in ("interleaved", "fifty_turns") else arguments.rounds
            interleave(arguments.servers, rounds, measures[name])


if __name__ == "__main__":
    main()
