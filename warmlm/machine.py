"""How much of this machine the process may use."""

import ctypes
import math
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Stands for a folder where there is none. Nothing is found under it, and not even root can write there.
NOWHERE = Path(os.devnull)
_M_ARENA_MAX = -8  # of glibc's mallopt
_UNTOUCHED_BYTES = 256 * 2**20  # address space of libraries and stacks that never becomes resident
_STACK_BYTES = 8 * 2**20


def cpu_count(root: Path = Path("/")) -> int:
    """Count the physical cores that we may use, within any cgroup quota. A second thread on one slows the kernels."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    count = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    for folder in _cgroups(root, "cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
        if quota.isdigit() and period.isdigit():
            count = min(count, max(1, math.floor(int(quota) / int(period))))
    return count


def memory_bytes(root: Path = Path("/")) -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            total = min(total, int(limit))
    return total


def resident_bytes() -> tuple[int, int]:
    """Return this process's memory now, and at its peak."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    now = own_bytes() or peak
    return now, max(now, peak)


def own_bytes() -> int | None:
    """Return this process's memory now, where the system says."""
    if sys.platform == "darwin":
        return _physical_footprint()
    pages = _read(Path("/proc/self/statm")).split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else None


def usable_bytes(root: Path = Path("/")) -> int:
    """Return the default memory limit: nine tenths of the machine or its cgroup, or what other programs leave.

    Under `ulimit -v` it is at most what libraries and threads leave of that.
    """
    fields = _read(root / "proc/meminfo").split()
    free = int(fields[fields.index("MemAvailable:") + 1]) * 1024 if "MemAvailable:" in fields else math.inf
    addressable = _address_limit() - _UNTOUCHED_BYTES - _STACK_BYTES * cpu_count(root)
    return int(max(0, min(0.9 * memory_bytes(root), free + (own_bytes() or 0), addressable)))


def conserve_address_space() -> None:
    """Under `ulimit -v`, keep libraries from reserving addresses that they won't use. Call it before threads start."""
    if _address_limit() == math.inf:
        return
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # it reserves 40 MB for each core as numpy is imported
    with suppress(AttributeError):  # only glibc has it, and reserves 64 MB for each thread without it
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _address_limit() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return math.inf if limit == resource.RLIM_INFINITY else limit


def return_freed_memory() -> None:
    with suppress(AttributeError):  # only glibc has it, and keeps freed memory without it
        ctypes.CDLL(None).malloc_trim(0)


def user_path(text: str) -> Path:
    """Read a path as a shell does: `~` is the home folder, and a `~name` that is nobody's stays as it is."""
    with suppress(RuntimeError, ValueError):
        return Path(text).expanduser()
    return Path(text)


def home_folder() -> Path:
    """Return the user's home, or `NOWHERE` for a user who has none, as in many containers."""
    try:
        return Path.home()
    except RuntimeError:
        return NOWHERE


def cache_folder() -> Path:
    usual = home_folder() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual) / "warmlm"


def config_folder() -> Path:
    chosen = os.environ.get("XDG_CONFIG_HOME")
    return (user_path(chosen) if chosen else home_folder() / ".config") / "warmlm"


def _physical_footprint() -> int | None:
    """Ask macOS for the figure that Activity Monitor shows, which includes Metal's buffers."""
    rusage_info_v0 = (ctypes.c_uint64 * 12)()
    failed = ctypes.CDLL(None).proc_pid_rusage(os.getpid(), 0, ctypes.byref(rusage_info_v0))
    return None if failed else int(rusage_info_v0[9])  # ri_phys_footprint


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield our cgroup's folder and each above it, since any of them may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
