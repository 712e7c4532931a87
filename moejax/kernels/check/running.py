"""The checks of `moejax check`, each compared and timed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import jax

from moejax.errors import MoejaxError, require_one_of
from moejax.kernels import Kernels
from moejax.kernels.check.comparing import compare
from moejax.kernels.check.limits import Limits, best_time, measure_limits
from moejax.kernels.check.suite import TYPES, Check, shape_for, tiling_checks, unpacking_checks, weightless_checks
from moejax.kernels.dispatch import Target


@dataclass(frozen=True)
class Result:
    kernel: str
    type: str
    backend: str
    nmse: float | None  # None if the kernel did not run, or gave NaN
    passed: bool
    fault: str | None
    microseconds: float | None = None  # None if interpreted
    share_of_limit: float | None = None
    limit: str | None = None  # "bandwidth" or "arithmetic": the one that allows less


def chosen_types(names: Sequence[str]) -> list[str]:
    """The types that are named, or else all types, with the usual ones first."""
    for name in (names := [name.upper() for name in names]):
        require_one_of("type", name, TYPES)
    return list(dict.fromkeys(names or ["Q4_K", "Q6_K", *TYPES]))


class Checker:
    def __init__(self, backend: str, interpret: bool = False) -> None:
        if interpret:
            require_one_of("with --interpret, backend", backend, ("gpu", "tpu"))
            self.kernels = Kernels(backend, Target(jax.local_devices(backend="cpu")[0], interpret=True))
        elif backend == "reference":
            raise MoejaxError("the reference is what the other backends are checked against; name one of those")
        else:
            self.kernels = Kernels(jax.local_devices()[0].platform if backend == "auto" else backend)
        self.target, self.shape = self.kernels.target, shape_for(self.kernels.target)

    @cached_property
    def limits(self) -> Limits:
        return measure_limits(self.target)

    def every_kernel(self, type_name: str) -> list[Check]:
        """The checks of every kernel for one type, and of those that take no weights."""
        settings = self.target.backend, self.shape, type_name
        return [*unpacking_checks(*settings), *tiling_checks(*settings), *weightless_checks(self.shape)]

    def checks(self, types: Sequence[str]) -> list[Check]:
        others = (check for name in types[1:] for check in unpacking_checks(self.target.backend, self.shape, name))
        return [*self.every_kernel(types[0]), *others]

    def run(self, check: Check) -> Result:
        case, timed = check.make(), not self.target.interpret
        nmse, fault, again = compare(self.target, case, check.tiling, timed, check.exact_function)
        assert self.kernels.support
        label, finite = self.kernels.support.label(self.target), nmse if math.isfinite(nmse) else None
        result = partial(Result, check.kernel, check.type, label, finite, not fault, fault)
        if not (timed and again):
            return result()
        seconds, limits = best_time(again) / case.turns, self.limits
        floor, limit = max(
            (case.bytes / limits.bytes, "bandwidth"), (case.operations / limits.operations, "arithmetic")
        )
        return result(seconds * 1e6, floor / seconds, limit)
