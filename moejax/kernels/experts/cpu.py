from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.dispatch import Target
from moejax.kernels.experts.gradient import backward
from moejax.kernels.input_gradient.cpu import sum_transposed
from moejax.kernels.matmul import cpu as matmul
from moejax.kernels.router import ExpertChoice
from moejax.kernels.weight_gradient import cpu as weight_gradient
from moejax.quant import AnyWeight, Weight
from moejax.quant.adapted import base_of


def decline(target: Target, x: Array, weights: tuple[AnyWeight, ...], choice: ExpertChoice | None) -> str | None:
    return native.unsupported(list(map(base_of, weights)))


def has_gradient(target: Target, x: Array, weights: tuple[AnyWeight, ...], choice: ExpertChoice | None) -> bool:
    return choice is not None


@dataclass(frozen=True)
class _InPlace:
    """The kernels sort for themselves, so rows stay as they are: one for each token, or for each assignment."""

    target: Target
    ids: Array
    dtype = jnp.float32

    def arranged(self, rows: Array) -> Array:
        return rows

    by_assignment = arranged

    def summed_by_token(self, rows: Array) -> Array:
        return native.FORMULAS.weighted_sum(rows, jnp.ones(self.ids.shape, jnp.float32))

    def forward(self, x: Array, *weights: AnyWeight) -> list[Array]:
        return matmul.run(self.target, x, weights, self.ids)

    def transposed(self, terms: list[tuple[Array, Weight]], dtype: Any) -> Array:
        return sum_transposed(terms, self.ids)

    def outer(self, x: Array, dy: Array, expert_count: int) -> Array:
        return weight_gradient.run(self.target, x, dy, self.ids, expert_count)

    def gated(self, gates: Array, ups: Array, shares: Array) -> tuple[Array, Any]:
        operands = gates, ups, shares.astype(jnp.float32)
        weighted = shares * native.FORMULAS.swiglu(gates, ups)
        return weighted, partial(native.kernel("moejax_swiglu_gradient", operands), *operands)


def _forward(target: Target, x: Array, weights: tuple[AnyWeight, ...], choice: ExpertChoice | None) -> Array:
    if choice is None:
        choice = ExpertChoice(jnp.zeros((len(x), 1), jnp.int32), jnp.ones((len(x), 1), jnp.float32))
    x = x.astype(jnp.float32)
    return native.call_with_weights("moejax_experts", [x], x, *choice, weights=weights)[0]


def _backward(target: Target, operands: Any, dy: Array) -> Any:
    return backward(_InPlace(target, operands[-1].ids), operands, dy)


run = jax.custom_vjp(_forward, nondiff_argnums=(0,))
run.defvjp(lambda target, *operands: (_forward(target, *operands), operands), _backward)
