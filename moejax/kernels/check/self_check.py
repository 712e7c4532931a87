"""No kernel serves a model on an accelerator until it has matched the reference there."""

import fcntl
import hashlib
import json
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jaxlib

from moejax.background import in_background
from moejax.errors import BackendError
from moejax.kernels.check.cases import forget_weights
from moejax.kernels.check.comparing import DeviceLost, compare
from moejax.kernels.check.trials import Trial, trial_of, unpacking_trials
from moejax.kernels.dispatch import Target
from moejax.paths import cache_folder
from moejax.version import __version__

# What the self-check has found, kept between runs: a file for each trial, device and set of versions.

_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_MOST_UNFINISHED = 2  # once may be a user's or a scheduler's doing


@cache
def _source_digest() -> str:
    """In a checkout, kernels change while the version does not."""
    package = Path(__file__).parents[2]
    files = sorted(path for part in ("kernels", "quant") for path in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def circumstances(target: Target) -> dict[str, Any]:
    """All that a kernel's behaviour may depend on, besides its operands."""
    return {
        "device": target.device.device_kind,
        "backend": f"{target.backend} (interpreted)" if target.interpret else target.backend,
        "moejax": __version__,
        "kernel_source": _source_digest(),
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "runtime": target.device.client.platform_version,  # CUDA's, or libtpu's
        "driver": re.findall(r" (\d+\.[\d.]+)", _NVIDIA_DRIVER.read_text())[:1] if _NVIDIA_DRIVER.exists() else None,
        "x64": jax.enable_x64.value,
    }


def remembered(target: Target, trial: object, find_fault: Callable[[], str | None]) -> str | None:
    """Runs `find_fault`, unless its verdict is on disk. Processes that share the folder take turns, so one runs it."""
    key = circumstances(target) | {"trial": repr(trial)}
    path = cache_folder("checks") / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json"
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            message = f"kernels will be checked at every start: {path.parent} is unusable ({error.strerror})"
            warnings.warn(f"{message}; XDG_CACHE_HOME moves it", stacklevel=1)
            return find_fault()

        def keep(**verdict: Any) -> dict[str, Any]:
            with suppress(OSError):  # a full disk costs only another check
                file.truncate(0)
                file.write(json.dumps(key | verdict, indent=1).encode())
            return verdict

        verdict: dict[str, Any] = {}
        with suppress(ValueError):  # new, or cut short
            verdict = json.loads(path.read_bytes())
        if (unfinished := verdict.get("unfinished", 0)) >= _MOST_UNFINISHED:
            verdict = keep(fault=f"it has ended the process {unfinished} times")
        if "fault" not in verdict:
            keep(unfinished=unfinished + 1)  # which stays if the kernel aborts
            try:
                verdict = keep(fault=find_fault())
            except DeviceLost as error:
                keep(fault=str(error))
                raise
            except BaseException:
                keep(unfinished=unfinished)
                raise
    return verdict["fault"] and f"{verdict['fault']}; to check it again, delete {path}"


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
        trial = trial_of(target, operation, operands)
        faults = (self._fault_in(target, operation, each) for each in (trial, *unpacking_trials(trial)))
        return next(filter(None, faults), None)

    def _fault_in(self, target: Target, operation: str, trial: Trial) -> str | None:
        if trial not in self._faults:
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
