"""Opens a model's prefix cache, with its budgets in memory and on disk."""

from warmlm.cache.folder import DRAFTS
from warmlm.cache.prefix_cache import PrefixCache
from warmlm.inference.kv.identity import identity_of
from warmlm.inference.kv.source import KVSource
from warmlm.inference.kv.state import SequenceCache
from warmlm.inference.kv.store import KVStore
from warmlm.origin import Origin
from warmlm.settings import Settings

_CACHE_SHARE = 1 / 4  # of the memory that the weights leave
_QUEUE_SHARE = 1 / 32  # of the memory limit, for KV on its way to the disk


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
    """Open a prefix cache with a share of the budgets. `probe` has run a few fixed tokens."""
    cache = new_cache(runner, int(cache_budget(settings, weight_bytes) * share))
    kv_bits = None if for_drafts else settings.kv_bits
    files = f"{origin.files} at {kv_bits} bits" if kv_bits else origin.files
    identity = identity_of(files, settings.quantize, backend, probe, arithmetic) if runner.layout.known else None
    queue_bytes = int(settings.memory_limit * _QUEUE_SHARE * share)
    spare_in_budget = for_drafts or settings.cache_memory is not None
    store = KVStore(runner, cache, identity, origin.name, queue_bytes, spare_in_budget=spare_in_budget)
    root = settings.cache_root / DRAFTS if for_drafts else settings.cache_root
    store.use_disk(root, int(settings.cache_disk * share), settings.cache_entries)
    return store


def cache_budget(settings: Settings, weight_bytes: int) -> int:
    """Return the most that the prefix cache may take in memory."""
    if settings.cache_memory is not None:
        return settings.cache_memory
    return max(0, int(_CACHE_SHARE * (settings.memory_limit - weight_bytes)))


def new_cache(runner: KVSource, budget: int) -> PrefixCache:
    return PrefixCache(budget, None, runner.layout.row_bytes, needs_snapshots=runner.layout.needs_snapshots)
