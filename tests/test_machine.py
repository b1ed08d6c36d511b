import os

import pytest

from warmlm import machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


def test_a_limit_on_any_cgroup_above_ours_counts(tmp_path):
    limits = {
        "a/cpu.max": "250000 100000",
        "a/b/cpu.max": "max 100000",
        "a/memory.max": "1000000",
        "a/b/memory.max": "max",
    }
    root = write(
        tmp_path, {"proc/self/cgroup": "0::/a/b\n"} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    )
    assert (machine.cpu_count(root), machine.memory_bytes(root)) == (2, 1_000_000)


def test_cgroups_version_1(tmp_path):
    limits = {
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "7",
    }
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    root = write(tmp_path, {"proc/self/cgroup": "2:cpu,cpuacct:/docker/x\n1:memory:/docker/x\n", **files})
    assert (machine.cpu_count(root), machine.memory_bytes(root)) == (1, 7)


def test_a_cores_second_thread_is_not_counted(tmp_path):
    siblings = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    assert machine.cpu_count(write(tmp_path, siblings)) == 4


def test_the_engine_runs_without_proc_cgroups_or_affinity(tiny, monkeypatch):
    from support.engines import BACKENDS, Driven

    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(machine, "_read", lambda path: "")
    assert machine.cpu_count() == os.cpu_count()
    for kernels in BACKENDS:
        assert Driven(tiny(dtype="bfloat16"), kernels, threads=None).run([1, 2]).usage.completion_tokens == 8
