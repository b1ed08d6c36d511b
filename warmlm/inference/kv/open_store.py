"""Opens a model's prefix cache, with its limits in memory and its identity on disk."""

import hashlib
from dataclasses import replace

from warmlm.cache.disk import QUEUE_BYTES
from warmlm.cache.identity import Identity
from warmlm.inference.kv.source import KVSource
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.store import KVStore, MemoryLimits
from warmlm.inference.kv.transfer import Export
from warmlm.origin import Origin
from warmlm.settings import Settings

_CACHE_SHARE = 1 / 4  # of the memory that the weights leave
_QUEUE_SHARE = 1 / 32  # of the memory limit, for KV on its way to the disk
_NAME_LENGTH = 200  # each file's header holds this much of the end of the model's name


def open_store(
    runner: KVSource,
    probe: SequenceCache,
    settings: Settings,
    *,
    origin: Origin,
    backend: str,
    arithmetic: str,
    weight_bytes: int,
    share: float,
    for_drafts: bool = False,
) -> KVStore:
    """Open a prefix cache with a `share` of the model's memory for KV. `probe` has run a few fixed tokens."""
    limits = memory_limits(settings, weight_bytes, share)
    if not runner.layout.known:
        return KVStore(runner, limits)
    identity = Identity(
        replace(origin, name=origin.name[-_NAME_LENGTH:]),
        backend,
        f"{arithmetic} {_digest_of(probe)}",
        kv_bits=None if for_drafts else settings.kv_bits,
        is_draft=for_drafts,
    )
    store = KVStore(runner, limits, identity)
    store.use_disk(settings.cache_root, settings.cache_disk, settings.cache_entries)
    return store


def memory_limits(settings: Settings, weight_bytes: int, share: float = 1) -> MemoryLimits:
    cache = settings.cache_memory
    if cache is None:
        cache = max(0, int(_CACHE_SHARE * (settings.memory_limit - weight_bytes)))
    write_queue = min(QUEUE_BYTES, int(settings.memory_limit * _QUEUE_SHARE * share))
    return MemoryLimits(int(cache * share), settings.cache_memory is not None, write_queue)


def _digest_of(probe: SequenceCache) -> str:
    """Return a digest of the probe's KV, which notices a release of MLX or mlx-lm that changes the results."""
    export = Export(probe)
    parts = [export.rows(0, probe.length), export.snapshot()]
    export.finish()
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]
