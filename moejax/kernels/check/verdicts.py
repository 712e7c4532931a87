"""What the self-check has found, kept between runs: a file for each trial, device and set of versions."""

import fcntl
import hashlib
import json
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib

from moejax.kernels.check.comparing import DeviceLost
from moejax.kernels.dispatch import Target
from moejax.paths import cache_folder
from moejax.version import __version__

_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_MOST_UNFINISHED = 2  # once may be a user's or a scheduler's doing


@cache
def _source_digest() -> str:
    """In a checkout, kernels change while the version does not."""
    package = Path(__file__).parents[2]
    files = sorted(path for room in ("kernels", "quant") for path in (package / room).rglob("*.py"))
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
    """Processes that share the folder take turns, so only the first pays."""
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
