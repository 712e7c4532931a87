"""Refusing what would not fit on a device, before the system kills the process for it."""

import math
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil

from moejax.errors import MoejaxError
from moejax.kernels.dispatch import LAYOUTS
from moejax.quant.packed import stored_bytes

CACHES: WeakSet[Any] = WeakSet()  # stores of experts that are read from disk, whose memory other things may have

# What a container, Slurm or systemd allows this process, which may be far less than its host has.

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """What these files hold, for each group with a limit that this process is in. Version 2 names no controller."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        for group in [Path(own), *Path(own).parents] if controller in controllers.split(",") else ():
            paths = [Path(f"{_MOUNT / controller}{group}", name) for name in names]
            words = [word for path in paths if path.exists() for word in path.read_text().split()]
            if words and all(word.isdecimal() for word in words):  # no limit is "max" or -1
                yield list(map(int, words))


def allowed_cpus() -> float:
    quotas = *_numbers("", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((time / period for time, period in quotas), default=math.inf)


def allowed_bytes() -> float:
    limits = *_numbers("", "memory.max"), *_numbers("memory", "memory.limit_in_bytes")
    return min((size for (size,) in limits), default=math.inf)


def held_type(backend: str, type_name: str, shape: Sequence[int]) -> str:
    """The type that a weight has once it is placed."""
    return "F32" if len(shape) == 1 or (backend, type_name) == ("tpu", "F16") else type_name


def held_bytes(backend: str, type_name: str, shape: Sequence[int]) -> int:
    return stored_bytes(held_type(backend, type_name, shape), shape, LAYOUTS[backend])


def free_host_bytes() -> int:
    return int(min(psutil.virtual_memory().available, allowed_bytes() - psutil.Process().memory_info().rss))


def free_bytes(device: Any) -> int:
    if device.platform != "cpu" and (stats := device.memory_stats()):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return free_host_bytes()


def host_bytes() -> int:
    return int(min(psutil.virtual_memory().total, allowed_bytes()))


def total_bytes(device: Any) -> int:
    """All of a device's memory. For a CPU, that is its host's."""
    if device.platform != "cpu" and (stats := device.memory_stats()):
        return stats["bytes_limit"]
    return host_bytes()


def peak_bytes(device: Any) -> int:
    """The most memory in use since the process began. For a CPU, that is the process's peak resident size."""
    if device.platform != "cpu" and (stats := device.memory_stats()):
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def make_room_on_host(size: int) -> None:
    """Empties the `CACHES` if fewer than `size` bytes are free."""
    if CACHES and size > free_host_bytes():
        for cache in list(CACHES):
            cache.give_up_memory()


def require_memory(device: Any, size: int, what: str, advice: str) -> None:
    caches = list(CACHES) if device.platform == "cpu" else []
    if caches and size <= free_host_bytes() + sum(each.held_bytes for each in caches):
        make_room_on_host(size)
    if size > (free := free_bytes(device)):
        raise MoejaxError(
            f"{what} is too large for memory: it needs {size / 1e9:.1f} GB, "
            f"and the {device.platform} has {free / 1e9:.1f} GB free; {advice}"
        )
