"""Loading the C++ library, and choosing its instruction set and thread count."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax import Array

from moejax.errors import require_integer, require_one_of
from moejax.kernels.dispatch import Target
from moejax.kernels.memory import allowed_cpus

_MODULE = "moejax.kernels.native._library"
_HANDLERS = (
    "matmul", "input_gradient", "weight_gradient", "experts", "attention", "attention_gradient", "indexer",
    "delta_rule",
    "rms_norm", "rotate", "swiglu", "swiglu_gradient", "weighted_sum", "softmax", "logsumexp", "highest", "copy_row",
)  # fmt: skip


def thread_count() -> int:
    """One for each physical core that this process may use: a core's second thread only contends.

    Threads spin between calls, so any past a quota would use it up for nothing.
    """
    if setting := os.environ.get("MOEJAX_THREADS"):
        require_integer("MOEJAX_THREADS", int(setting) if setting.isdecimal() else setting, 1, 1024)
        return int(setting)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, allowed_cpus(), max(2, psutil.cpu_count(logical=False) or allowed))))


@cache
def library() -> ctypes.CDLL:
    spec = find_spec(_MODULE)
    assert spec
    loaded = ctypes.CDLL(spec.origin)
    loaded.moejax_instruction_set_name.restype = loaded.moejax_chosen_instruction_set.restype = ctypes.c_char_p
    loaded.moejax_spin_dot_products.restype = ctypes.c_int64
    if name := os.environ.get("MOEJAX_INSTRUCTION_SET"):
        choose_instruction_set(loaded, name)
    loaded.moejax_start_threads(thread_count())
    for handler in (f"moejax_{name}" for name in _HANDLERS):
        jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(getattr(loaded, handler)), platform="cpu")
    return loaded


def instruction_sets(loaded: ctypes.CDLL) -> list[str]:
    """The instruction sets that this processor runs, slowest first."""
    return [loaded.moejax_instruction_set_name(i).decode() for i in range(loaded.moejax_instruction_set_count())]


def choose_instruction_set(loaded: ctypes.CDLL, name: str) -> None:
    require_one_of("on this processor, the instruction set", name, instruction_sets(loaded))
    loaded.moejax_choose_instruction_set(instruction_sets(loaded).index(name))


def unavailable(target: Target) -> str | None:
    return None if find_spec(_MODULE) else "its C++ library is not built (in a checkout, run `pip install -e .`)"


def label(target: Target) -> str:
    return f"cpu ({library().moejax_chosen_instruction_set().decode()})"


def kernel(handler: str, results_like: Sequence[Array | jax.ShapeDtypeStruct], **options: Any) -> Callable[..., Any]:
    library()
    results = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results_like]
    return jax.ffi.ffi_call(handler, results, vmap_method="sequential", **options)


def places(starts: Array, stops: Array, slots: Array | None, firsts: Array | None) -> list[Array]:
    """The last operands of a token mixer. Attention has pages in place of slots."""
    slots = jnp.arange(len(starts), dtype=jnp.int32) if slots is None else slots
    return [starts, stops, slots, *([] if firsts is None else [firsts])]
