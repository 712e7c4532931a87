"""For an operation whose kernels only go forward."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax

from moejax.jax_settings import numpy_rules
from moejax.kernels.dispatch import Kernels

Call = Callable[..., Any]  # of a function that runs the operation, and of the arrays. It adds what is static


def _forward(kernels: Kernels, operation: str, call: Call, *arrays: Any) -> Any:
    return call(partial(kernels.run, operation), *arrays)


@numpy_rules()
def _backward(kernels: Kernels, operation: str, call: Call, arrays: Any, gradients: Any) -> Any:
    kernels.record(f"{operation}_gradient", "reference")
    return jax.vjp(partial(call, import_module(f"moejax.kernels.{operation}.reference").run), *arrays)[1](gradients)


_by_kernels = jax.custom_vjp(_forward, nondiff_argnums=(0, 1, 2))
_by_kernels.defvjp(lambda *arguments: (_forward(*arguments), arguments[3:]), _backward)


def with_reference_gradient(kernels: Kernels, operation: str, call: Call, *arrays: Any) -> Any:
    """The reference itself has no custom rule, which leaves it forward mode."""
    return (_forward if kernels.backend == "reference" else _by_kernels)(kernels, operation, call, *arrays)
