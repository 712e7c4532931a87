"""No kernel serves a model on an accelerator until it has matched the reference there."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

import jax

from moejax.background import in_background
from moejax.errors import BackendError
from moejax.kernels.check.comparing import DeviceLost, compare
from moejax.kernels.check.shrinking import trial_of
from moejax.kernels.check.trials import Trial, forget_weights
from moejax.kernels.check.verdicts import remembered
from moejax.kernels.dispatch import Target

_MOST_SECONDS = 240  # for a trial. Other hosts wait 300, so a hang is remembered before they end the job


def _outside_the_trace(function: Callable[[], str | None], seconds: float | None = None) -> str | None:
    """A kernel is first met while its caller is traced, where nothing can run. A new thread is inside no trace."""
    x64 = jax.enable_x64.value

    def with_callers_settings() -> str | None:
        with jax.enable_x64(x64):
            return function()

    result = in_background(with_callers_settings)
    if not wait([result], seconds).done:
        raise DeviceLost(f"it did not finish in {seconds} seconds")
    return result.result()


def _find_fault(target: Target, trial: Trial) -> str | None:
    try:
        return compare(target, trial.case(), trial.tiling).fault
    finally:
        forget_weights()


class SelfCheck:
    """`agree` turns this process's cause, or None, into that of the job. All processes meet the same trials in turn."""

    def __init__(self, agree: Callable[[str | None], str | None] = lambda cause: cause) -> None:
        self._agree = agree
        self._faults: dict[Trial, str | None] = {}

    def agreed(self, cause: str | None) -> str | None:
        return _outside_the_trace(partial(self._agree, cause))

    def fault(self, target: Target, operation: str, operands: Sequence[Any]) -> str | None:
        if (trial := trial_of(target, operation, operands)) not in self._faults:
            try:
                find = partial(_outside_the_trace, partial(_find_fault, target, trial), _MOST_SECONDS)
                own = remembered(target, trial, find)
            except DeviceLost as error:
                raise BackendError(
                    f"backend {target.backend!r} cannot run {operation}: on {trial}, {error}. The device may be "
                    "unusable now, so start again: backend 'auto' will then do without this kernel"
                ) from None
            self._faults[trial] = self.agreed(own and f"on {trial}, {own}")
        return self._faults[trial]
