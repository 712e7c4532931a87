"""What a device can do at best, measured on it."""

import ctypes
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax.kernels.dispatch import Target
from moejax.kernels.native.library import library

_MEBIBYTES = 1024  # past any cache
_SIDE = 8192
_ROUND_SECONDS = 0.1
_MOST_CALLS = 30


class Limits(NamedTuple):
    """Rates per second. Operations are on bfloat16, or on a CPU on 8-bit integers."""

    bytes: float
    operations: float


def best_time(call: Callable[[], Any], rounds: int = 3) -> float:
    """The seconds that a call takes. Calls are queued together, which hides most of the time to launch one."""
    times, start = [], time.perf_counter()
    jax.block_until_ready(call())
    calls = min(_MOST_CALLS, math.ceil(_ROUND_SECONDS / (time.perf_counter() - start)))
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            last = call()
        jax.block_until_ready(last)
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def _measure_bytes(device: Any) -> float:
    if device.platform == "cpu":
        host, native = np.ones(_MEBIBYTES << 20, np.uint8), library()
        operands = ctypes.c_void_p(host.ctypes.data), ctypes.c_int64(_MEBIBYTES)
        return host.size / best_time(lambda: native.moejax_read_mebibytes(*operands))
    with jax.default_device(device):
        memory = jnp.ones(_MEBIBYTES << 18, jnp.float32)
    jax.block_until_ready(-memory)  # compiles it
    return 2 * memory.nbytes / best_time(lambda: -memory)


def measure_operations(device: Any) -> float:
    if device.platform == "cpu":
        spin = partial(library().moejax_spin_dot_products, ctypes.c_int64(256))
        return spin() / best_time(spin)
    with jax.default_device(device):
        square = jax.random.normal(jax.random.key(0), (_SIDE, _SIDE), jnp.bfloat16)
    jax.block_until_ready(square @ square)
    return 2 * _SIDE**3 / best_time(lambda: square @ square)


def measure_limits(target: Target) -> Limits:
    return Limits(_measure_bytes(target.device), measure_operations(target.device))
