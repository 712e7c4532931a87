import os

import jax
import psutil
import pytest

from moejax.kernels import memory
from moejax.kernels.memory import free_bytes
from moejax.kernels.native.library import thread_count


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Has 64 cores, and control groups with the given files."""
    monkeypatch.delenv("MOEJAX_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "memberships")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"memberships": "0::/", "cpu.max": "max 100000"}, 64),
        ({"memberships": "0::/", "cpu.max": "200000 100000"}, 2),
        ({"memberships": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"memberships": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"memberships": "0::/job/step", "job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ({"memberships": "3:cpu,cpuacct:/docker/1", "cpu/cpu.cfs_quota_us": 20, "cpu/cpu.cfs_period_us": 10}, 2),
        ({"memberships": "3:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, 64),
    ],
)
def test_threads_keep_to_a_quota(host, files, threads):
    host(files)
    assert thread_count() == threads


def test_threads_keep_to_taskset(host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 9})
    assert thread_count() == 2


@pytest.mark.parametrize(
    ("line", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")]
)
def test_memory_keeps_to_a_limit(host, line, file):
    device = jax.devices("cpu")[0]
    host({"memberships": line, file: psutil.Process().memory_info().rss + 10**8})
    assert free_bytes(device) == pytest.approx(10**8, rel=0.5)
