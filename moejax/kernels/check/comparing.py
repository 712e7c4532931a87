"""Running a case on a backend and on the reference."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moejax.errors import BackendError
from moejax.jax_settings import numpy_rules
from moejax.kernels.check.cases import Case
from moejax.kernels.dispatch import Kernels, Target
from moejax.quant import PackedWeight


class DeviceLost(BackendError):
    """A kernel has hung, or has left the device unusable by this process."""


class Outcome(NamedTuple):
    nmse: float  # of the worst result. NaN if the kernel gave one, or did not run
    fault: str | None
    again: Callable[[], Any] | None = None  # takes all its turns


def program_of(kernels: Kernels, case: Case, turns: int) -> Any:
    @jax.jit
    @numpy_rules()
    def in_turn(*operands: Any) -> Any:
        one = partial(case.function, kernels)
        if turns == 1:
            return [result[None] for result in one(0, *operands)]
        # Unrolled, since a loop would stay outside a CUDA graph.
        return lax.scan(lambda _, turn: (None, one(turn, *operands)), None, jnp.arange(turns), unroll=True)[1]

    return in_turn


def _prepared(kernels: Kernels, case: Case, turns: int) -> tuple[Any, Any]:
    """A function and its operands. The reference keeps the file's bytes, so that a fault in repacking shows too."""
    weights = jax.tree.map(kernels.place, case.weights, is_leaf=lambda node: isinstance(node, PackedWeight))
    return program_of(kernels, case, turns), (weights, *jax.device_put(case.operands, kernels.target.device))


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line:.300}"


def _is_transient(error: Exception) -> bool:
    """A lack of memory or disk says nothing of the kernel, unless the memory is that on the chip."""
    exhausted = "RESOURCE_EXHAUSTED" in str(error) and not re.search("(?i)vmem|smem|shared memory", str(error))
    return exhausted or isinstance(error, MemoryError | OSError)


def _nmse(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> float:
    """The normalised mean squared error of the worst result, in the first turn."""
    pairs = [(np.float64(own[0]), np.float64(right[0])) for own, right in zip(got, want, strict=True)]
    if any(own.shape != right.shape for own, right in pairs):
        return math.nan
    return float(np.max([np.square(own - right).sum() / (np.square(right).sum() or 1) for own, right in pairs]))


def misfit(case: Case, got: Sequence[np.ndarray], nmse: float) -> str | None:
    """What is wrong with the results, if anything is."""
    if not nmse < case.tolerance:
        return f"it gives wrong values (NMSE {nmse:.2g}, where {case.tolerance:g} is allowed)"
    if case.bounds and (wrong := np.count_nonzero((got[0][0] < case.bounds[0]) | (got[0][0] > case.bounds[1]))):
        return f"it unpacks {wrong:,} of {got[0][0].size:,} weights to values that no rounding gives"
    return None


def _attempt(function: Any, operands: Any) -> tuple[Any, Any] | str:
    """The compiled function and its results, or else the fault."""
    stage = "it does not compile"
    try:
        compiled, stage = function.lower(*operands).compile(), "it fails as it runs"
        return compiled, jax.device_get(compiled(*operands))
    except Exception as error:
        if _is_transient(error):
            raise
        fault = f"{stage} ({_first_line(error)})"
    try:
        jax.block_until_ready(jnp.ones(8) + jnp.ones(8))
    except jax.errors.JaxRuntimeError:
        raise DeviceLost(fault) from None
    return fault


def compare(target: Target, case: Case, tiling: Any = None, timed: bool = False, exact_function: Any = None) -> Outcome:
    """A kernel's fault is returned as an outcome. A failure that using the reference would not avoid is raised."""
    with jax.default_device(target.device):
        exact = case._replace(function=exact_function or case.function)
        reference, stored = _prepared(Kernels("reference", target), exact, 1)
        want = jax.device_get(reference(*stored))
        kernels = Kernels(target.backend, replace(target, tiling=tiling, peers=1))
        function, operands = _prepared(kernels, case, case.turns if timed else 1)
        if isinstance(attempt := _attempt(function, operands), str):
            return Outcome(math.nan, attempt)
        nmse = _nmse(attempt[1], want)
        if not (fault := misfit(case, attempt[1], nmse)):
            return Outcome(nmse, None, partial(attempt[0], *operands))
        repacked = jax.device_get(reference(*operands))
        if misfit(case, repacked, _nmse(repacked, want)):
            raise BackendError(f"backend {target.backend!r} repacks weights wrongly here; use backend 'reference'")
    return Outcome(nmse, fault)
