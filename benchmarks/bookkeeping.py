"""How the cache's look-up and bookkeeping grow with its entries and with a prompt's length. It needs no model."""

import random
import statistics
import time

from warmlm.cache.prefix_cache import PrefixCache
from warmlm.cache.rows import allocate, memory_cost

ROW_BYTES = 8


def turn_microseconds(entries: int, length: int) -> float:
    """One look-up and one insertion, in a full cache."""
    cache = PrefixCache(memory_cost(length, ROW_BYTES) * entries, None, ROW_BYTES, needs_snapshots=False)
    chats = [random.choices(range(50_000), k=length) for _ in range(entries)]

    def turn(tokens: list[int]) -> float:
        started = time.perf_counter()
        cache.find(tokens, lambda: None)
        cache.keep(tokens, lambda start, end: allocate(end - start, ROW_BYTES))
        return time.perf_counter() - started

    for tokens in chats:
        turn(tokens)
    recent = chats[entries // 2 :]
    return 1e6 * statistics.median(
        turn(random.choice(recent) + random.choices(range(50_000), k=30)) for _ in range(300)
    )


if __name__ == "__main__":
    print("| entries | tokens | microseconds a turn |")
    for entries, length in ((100, 2000), (1000, 2000), (100, 20_000), (1000, 20_000)):
        print(f"| {entries} | {length} | {turn_microseconds(entries, length):.0f} |")
