"""The gradients of attention and the delta rule: by their own kernels where those have one, or else the reference's."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
from jax.tree_util import Partial

from moejax.jax_settings import numpy_rules
from moejax.kernels.dispatch import Kernels

Call = Callable[..., Any]  # `call(run, *arrays)` passes `run` the arrays and the operation's static operands


def _forward(kernels: Kernels, operation: str, call: Call, *arrays: Any) -> Any:
    return call(partial(kernels.run, operation), *arrays)


def _by_reference(operation: str, call: Call, arrays: Any, gradients: Any) -> Any:
    reference = import_module(f"moejax.kernels.{operation}.reference")
    return jax.vjp(partial(call, reference.run), *arrays)[1](gradients)


def _forward_for_gradient(kernels: Kernels, operation: str, call: Call, *arrays: Any) -> tuple[Any, Any]:
    """The results, and the function that takes their gradients back."""
    forward = partial(_forward, kernels, operation, call)
    if call(partial(kernels.differentiates, operation), *arrays):
        return jax.vjp(forward, *arrays)
    return forward(*arrays), Partial(partial(_by_reference, operation, call), arrays)


@numpy_rules()
def _backward(kernels: Kernels, operation: str, call: Call, take_back: Any, gradients: Any) -> Any:
    return take_back(gradients)


_by_kernels = jax.custom_vjp(_forward, nondiff_argnums=(0, 1, 2))
_by_kernels.defvjp(_forward_for_gradient, _backward)


def run_differentiably(kernels: Kernels, operation: str, call: Call, *arrays: Any) -> Any:
    """The reference backend gets no custom VJP, so that forward mode works there too."""
    return (_forward if kernels.backend == "reference" else _by_kernels)(kernels, operation, call, *arrays)
