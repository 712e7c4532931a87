"""Every kernel against its reference, on the device at hand, with random weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.errors import MoejaxError, require_one_of
from moejax.kernels.check.cases import TYPES, Case, cases_for, common_cases, shape_for
from moejax.kernels.check.limits import Limits, best_time, measure_limits
from moejax.kernels.dispatch import Kernels, Target

# Fast kernels round their operands to 8 bits, which gives about 1e-5 to 1e-4. A wrong one gives 1e-2 or more.
TOLERANCE = 5e-4


@dataclass(frozen=True)
class Result:
    kernel: str
    type: str
    backend: str
    nmse: float
    passed: bool
    microseconds: float | None = None  # None if interpreted
    share_of_limit: float | None = None
    limit: str | None = None  # "bandwidth" or "arithmetic": the one that allows less


def kernels_to_check(backend: str, interpret: bool) -> Kernels:
    if interpret:
        require_one_of("with --interpret, backend", backend, ("gpu", "tpu"))
        return Kernels(backend, Target(jax.local_devices(backend="cpu")[0], interpret=True))
    if backend == "reference":
        raise MoejaxError("the reference is what the other backends are checked against; name one of those")
    return Kernels(jax.local_devices()[0].platform if backend == "auto" else backend)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _repeat(function: Any, kernels: Kernels, count: int, operands: Any) -> Array:
    if count == 1:
        return function(kernels, 0, *operands)[None]
    return lax.map(lambda turn: function(kernels, turn, *operands), jnp.arange(count))


def _run(case: Case, kernels: Kernels, reference: Kernels, limits: Limits | None) -> Result:
    repeats = case.repeats if limits else 1
    operands = jax.device_put(case.operands, kernels.target.device)
    got = _repeat(case.function, kernels, repeats, operands)
    exact = jax.device_put(case.exact_operands or case.operands, kernels.target.device)
    want = _repeat(case.exact_function or case.function, reference, 1, exact)
    nmse = float(jnp.square(got[:1] - want).sum() / jnp.square(want).sum())
    assert kernels.support
    result = partial(Result, case.kernel, case.type, kernels.support.label(kernels.target), nmse, nmse < TOLERANCE)
    if limits is None:
        return result()
    seconds = best_time(lambda: _repeat(case.function, kernels, repeats, operands)) / repeats
    floor, limit = max((case.bytes / limits.bytes, "bandwidth"), (case.operations / limits.operations, "arithmetic"))
    return result(seconds * 1e6, floor / seconds, limit)


def check_kernels(kernels: Kernels, types: Sequence[str] = ()) -> Iterator[Result]:
    """For these weight types or else all, and then the kernels that take no weights."""
    types = [name.strip().upper() for name in types] or TYPES
    for name in types:
        require_one_of("type", name, TYPES)
    reference, shape = Kernels("reference", kernels.target), shape_for(kernels.target)
    limits = None if kernels.target.interpret else measure_limits(kernels.target)
    for name in types:
        yield from (
            _run(case, kernels, reference, limits) for case in cases_for(kernels, shape, name, first=name == types[0])
        )
    yield from (_run(case, kernels, reference, limits) for case in common_cases(shape))
