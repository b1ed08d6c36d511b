"""Drives a prefix cache with made-up rows, and no model."""

import hashlib
from concurrent.futures import wait

import numpy as np

from warmlm.cache.disk import DiskCache
from warmlm.cache.identity import Identity
from warmlm.cache.prefix_cache import PrefixCache
from warmlm.cache.tree import SNAPSHOT
from warmlm.origin import Origin

WIDTH = 8
IDENTITY = Identity(Origin("test", "checkpoint", "files", 4, calibrated=True), "avx2", "1")


def rows_of(tokens):
    """Like real KV, a row depends on every token up to its own."""
    digests = b"".join(hashlib.md5(repr(tokens[: end + 1]).encode()).digest()[:WIDTH] for end in range(len(tokens)))
    return np.frombuffer(digests, np.uint8).reshape(len(tokens), WIDTH)


def open_cache(root=None, memory=10**9, disk=10**9, snapshots=False, identity=IDENTITY):
    return PrefixCache(memory, root and DiskCache(root, identity, disk), WIDTH, needs_snapshots=snapshots)


def keep(cache, tokens, snapshot=False):
    rows = rows_of(tokens)
    cache.keep(tokens, lambda start, end: rows[start:end])
    if snapshot:
        cache.keep_snapshot(tokens, lambda since: rows_of([*tokens, SNAPSHOT])[-1:])


def found(cache, tokens):
    """How much is cached, having checked that it is right."""
    parts = None
    while parts is None:
        hit = cache.find(tokens, lambda: None)
        wait(hit.reads)
        parts = hit.parts()
    expected = rows_of(tokens[: hit.length] + [SNAPSHOT] * len(hit.snapshots))
    assert b"".join(part.tobytes() for part in parts) == expected.tobytes()
    return hit.length


def stored(root, *conversations, **options):
    cache = open_cache(root, **options)
    for tokens in conversations:
        keep(cache, tokens, options.get("snapshots", False))
    cache.close().result()
    return sorted(root.glob("*/*"))
