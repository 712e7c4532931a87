"""The one place where a kernel is chosen.

A backend is a support package, with `unavailable`, `place` and `label`, and a module in each
operation's folder, with `decline` and `run`. Refusals return their reason. Where `run` may be differentiated,
the module says when by `has_gradient`. Offloaded experts go to the host, whatever the backend.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

import jax

from moejax.errors import BackendError, require_integer, require_one_of
from moejax.jax_settings import numpy_rules
from moejax.kernels.formulas import XLA, Formulas
from moejax.quant import CPU_TILES, GPU_TILES, TPU_TILES, Weight
from moejax.quant.packed import needs_the_host, offloaded_in

# The support package, and the module in each operation's folder.
_HOMES = {"cpu": ("native", "cpu"), "gpu": ("mosaic_gpu", "pallas"), "tpu": ("mosaic_tpu", "pallas")}
LAYOUTS = {"reference": None, "cpu": CPU_TILES, "gpu": GPU_TILES, "tpu": TPU_TILES}
BACKENDS = ("auto", "reference", *_HOMES)
FUSED_MAX_WIDTH = 8192
_ON_HOST = ("experts", "matmul", "input_gradient")  # the operations that take offloaded experts
_REFERENCE = "the much slower reference"


@dataclass(frozen=True)
class Target:
    """Where a kernel is to run. With `interpret`, a Pallas kernel is interpreted there."""

    device: Any
    interpret: bool = False
    backend: str = ""  # set by `Kernels`; until then, what `auto` stands for
    peers: int = 1  # the devices that share the experts, so that only one assignment in so many is this one's
    tiling: Any = None  # for products by expert, in place of the table's

    @property
    def pallas(self) -> ModuleType:
        """The GPU's and the TPU's kernels have the same signatures."""
        return import_module(f"moejax.kernels.{_HOMES[self.backend][0]}.kernels")


@contextmanager
def kernel_settings() -> Iterator[None]:
    """Kernels index with 32 bits, and choose their own precision."""
    with jax.enable_x64(False), jax.default_matmul_precision("default"):
        yield


def devices_for(backend: str) -> list[Any]:
    """The backend's devices, in all processes."""
    try:
        return jax.devices(backend if backend in _HOMES else None)
    except RuntimeError as error:
        raise BackendError(f"backend {backend!r} cannot run: JAX finds no such device") from error


def first_local(devices: Iterable[Any]) -> Any:
    return next(device for device in devices if device.process_index == jax.process_index())


class Inspector(Protocol):
    """Decides whether kernels can be trusted. Each method gives the cause, if they cannot."""

    def agreed(self, cause: str | None) -> str | None:
        """Returns this process's cause, or else that of any other process."""

    def fault(self, target: Target, operation: str, operands: Sequence[Any]) -> str | None: ...


class Kernels:
    """A model's choice of backend, and the record of what each of its operations really used."""

    def __init__(
        self,
        backend: str = "auto",
        target: Target | None = None,
        *,
        fused: bool = True,
        fused_max_width: int = FUSED_MAX_WIDTH,
        inspector: Inspector | None = None,
    ) -> None:
        require_one_of("backend", backend, BACKENDS)
        require_integer("fused_max_width", fused_max_width, 0, 2**31 - 1)
        self.fused, self.fused_max_width, self.inspector = fused, fused_max_width, inspector
        self._by_name = backend != "auto"
        target = target or Target(first_local(devices_for(backend)))
        self.backend = backend if self._by_name else target.backend or target.device.platform
        self.target = replace(target, backend=self.backend)
        self._used: dict[str, set[str]] = defaultdict(set)
        self._warned: set[str] = set()
        self._checking = False
        unavailable = None if self.backend == "reference" else "moejax has no kernels for this device"
        if self.support:
            unavailable = self.support.unavailable(self.target)
        if unavailable := inspector.agreed(unavailable) if inspector else unavailable:
            self._refuse("run", unavailable)
            self.backend = "reference"

    def for_checking(self) -> "Kernels":
        """A copy that checks each kernel as a model is traced. It then traces the reference, which is quicker."""
        checking = copy(self)
        checking._used, checking._checking = defaultdict(set), True
        return checking

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernels":
        return self  # copies of a model run on the same device

    @property
    def support(self) -> ModuleType | None:
        return import_module(f"moejax.kernels.{_HOMES[self.backend][0]}") if self.backend in _HOMES else None

    @property
    def formulas(self) -> Formulas:
        return getattr(self.support, "FORMULAS", XLA)

    @property
    def used(self) -> dict[str, str]:
        """For each operation traced so far, what ran it."""
        return {operation: " and ".join(sorted(labels)) for operation, labels in sorted(self._used.items())}

    def record(self, operation: str, label: str) -> None:
        self._used[operation].add(label)

    def _refuse(self, work: str, reason: str, instead: str = _REFERENCE) -> None:
        message = f"backend {self.backend!r} cannot {work}: {reason}"
        if self._by_name:
            raise BackendError(message)
        if work not in self._warned:
            self._warned.add(work)
            warnings.warn(f"{message}. Using {instead} instead.", stacklevel=2)

    def place(self, weight: Weight, device: Any = None) -> Weight:
        """Moves a weight from host memory to the device, in the layout that the backend multiplies."""
        target = replace(self.target, device=device or self.target.device)
        if self.support and not needs_the_host(weight):
            return self.support.place(target, weight)
        return jax.device_put(weight, target.device)

    def _kernel(self, operation: str) -> ModuleType:
        return import_module(f"moejax.kernels.{operation}.{_HOMES[self.backend][1]}")

    def reason_to_decline(self, operation: str, *operands: Any) -> str | None:
        if not self.support or (operation in _ON_HOST and offloaded_in(operands)):
            return None
        return self._kernel(operation).decline(self.target, *operands)

    def _fault(self, operation: str, operands: Sequence[Any]) -> str | None:
        return self.inspector.fault(self.target, operation, operands) if self.inspector else None

    def offers(self, operation: str, *operands: Any) -> bool:
        """Whether the backend can run an operation that only fuses others. If not, the caller runs those."""
        if not self.support or self.reason_to_decline(operation, *operands):
            return False
        if fault := self._fault(operation, operands):
            self._refuse(f"run {operation}", fault, instead="the operations that it fuses")
        return not fault

    def differentiates(self, operation: str, *operands: Any, instead: str | None = None) -> bool:
        """Whether the operation's own kernels give its gradient. If not, the reference does, or what is `instead`."""
        gradient = f"{operation}_gradient"
        offered = bool(self.support and self._kernel(operation).has_gradient(self.target, *operands))
        offered = offered and not offloaded_in(operands) and not self._reason_to_refuse(operation, operands)
        if offered and (fault := self._fault(gradient, operands)):
            self._refuse(f"run {gradient}", fault, instead or _REFERENCE)
            offered = False
        if offered or not instead:
            self.record(gradient, self.support.label(self.target) if self.support and offered else "reference")
        return offered

    def _reason_to_refuse(self, operation: str, operands: Sequence[Any]) -> str | None:
        return self.reason_to_decline(operation, *operands) or self._fault(operation, operands)

    @numpy_rules()
    def run(self, operation: str, *operands: Any) -> Any:
        with jax.named_scope(operation):
            if offloaded_in(operands):
                self.record(operation, "offloaded to " + import_module("moejax.kernels.native").label(self.target))
                return getattr(import_module("moejax.kernels.offloading.products"), operation)(self.target, *operands)
            if self.support:
                if reason := self._reason_to_refuse(operation, operands):
                    self._refuse(f"run {operation}", reason)
                elif not self._checking:
                    self.record(operation, self.support.label(self.target))
                    with kernel_settings():
                        return self._kernel(operation).run(self.target, *operands)
            self.record(operation, "reference")
            return import_module(f"moejax.kernels.{operation}.reference").run(*operands)
