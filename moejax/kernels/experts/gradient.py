"""The gradient of a layer of experts, on a CPU or a GPU.

Nothing is kept from the forward pass: the gate and up products are worked out again. The down product is not, since the
gradient of a routing weight, `dy . down(hidden)`, is also `down_transposed(dy) . hidden`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.kernels.dispatch import kernel_settings
from moejax.kernels.router import ExpertChoice
from moejax.quant import AdaptedWeight, AnyWeight, PackedWeight, Weight
from moejax.quant.adapted import base_of


class Products(Protocol):
    """A backend's products by expert, on rows in an arrangement of its own."""

    @property
    def dtype(self) -> Any:
        """The type of the values between products."""

    def arranged(self, rows: Array) -> Array:
        """Puts a row for each token, or for each assignment, into the backend's arrangement."""

    def by_assignment(self, rows: Array) -> Array: ...

    def summed_by_token(self, rows: Array) -> Array: ...

    def forward(self, x: Array, *weights: AnyWeight) -> list[Array]: ...

    def transposed(self, terms: list[tuple[Array, Weight]], dtype: Any) -> Array:
        """The sum of each gradient times its weight."""

    def outer(self, x: Array, dy: Array, expert_count: int) -> Array: ...

    def gated(self, gates: Array, ups: Array, shares: Array) -> tuple[Array, Callable[[Array], Any]]:
        """What `jax.vjp` gives for `shares * swiglu(gates, ups)`."""


def _through(
    products: Products, x: Array, dys: list[Array], weights: tuple[AnyWeight, ...], dtype: Any
) -> tuple[Array, list[Any]]:
    """The gradient of `x`, and the gradients of some weights that all multiplied it."""

    def gradient_of(weight: Any, x: Array, dy: Array) -> Array:
        return products.outer(x, dy, len(weight)).astype(weight.dtype)

    terms, d_weights = [], []
    adapted = [weight for weight in weights if isinstance(weight, AdaptedWeight)]
    inners = iter(products.forward(x, *(weight.update.a for weight in adapted)) if adapted else [])
    for dy, weight in zip(dys, weights, strict=True):
        terms.append((dy, base := base_of(weight)))
        d_weight: Any = None if isinstance(base, PackedWeight) else gradient_of(base, x, dy)
        if isinstance(weight, AdaptedWeight):
            a, b, scale = weight.update.a, weight.update.b, weight.update.scale
            d_inner = scale * products.transposed([(dy, b)], jnp.float32)
            terms.append((d_inner, a))
            d_a, d_b = gradient_of(a, x, d_inner), scale * gradient_of(b, next(inners), dy)
            d_weight = AdaptedWeight(d_weight, replace(weight.update, a=d_a, b=d_b))
        d_weights.append(d_weight)
    return products.transposed(terms, dtype), d_weights


@numpy_rules()
@kernel_settings()
def backward(products: Products, operands: Any, dy: Array) -> tuple[Array, tuple[Any, ...], ExpertChoice]:
    x, weights, (_, shares) = operands
    inputs, d_outputs = (products.arranged(array.astype(products.dtype)) for array in (x, dy))
    gates, ups = (each.astype(jnp.float32) for each in products.forward(inputs, *weights[:2]))
    weighted, through_gate = products.gated(gates, ups, products.arranged(shares[..., None]))
    d_weighted, d_down = _through(products, weighted, [d_outputs], weights[2:], products.dtype)
    d_gates, d_ups, d_own_shares = through_gate(d_weighted.astype(jnp.float32))
    d_inputs, d_gate_and_up = _through(products, inputs, [d_gates, d_ups], weights[:2], x.dtype)
    d_shares = products.by_assignment(d_own_shares)[..., 0]
    d_x = products.summed_by_token(d_inputs).astype(x.dtype)
    return d_x, (*d_gate_and_up, *d_down), ExpertChoice(None, d_shares.astype(shares.dtype))  # type: ignore[arg-type]
