from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.kernels.dispatch import Target, kernel_settings
from moejax.kernels.experts.gradient import backward
from moejax.kernels.formulas import XLA
from moejax.kernels.router import ExpertChoice
from moejax.kernels.tiles import Tiling, TokenTiles, for_backward, plan_tiles, tile_by_expert
from moejax.quant import AnyWeight, Weight
from moejax.quant.adapted import base_of


def decline(target: Target, x: Array, weights: tuple[AnyWeight, ...], choice: ExpertChoice | None) -> str | None:
    return target.pallas.unsupported(list(map(base_of, weights)))


def has_gradient(target: Target, x: Array, weights: tuple[AnyWeight, ...], choice: ExpertChoice | None) -> bool:
    """A dense layer has no sorting to save."""
    return target.backend == "gpu" and choice is not None


def _forward(target: Target, x: Array, weights: tuple[AnyWeight, ...], choice: Any) -> tuple[Array, Any]:
    """The tokens are sorted once, and stay in their tiles from the gate to the last product."""
    tiles, tiling = plan_tiles(target, len(x), None if choice is None else choice.ids, list(map(base_of, weights)))
    multiply = partial(target.pallas.multiply_tiles, target, tiling)
    inputs = target.pallas.permute(target, tiles, x) if target.backend == "gpu" else tiles.permute(x)
    (hidden,) = multiply(inputs, tiles, weights[:2], jnp.bfloat16, gated=True)
    (outputs,) = multiply(hidden, tiles, weights[2:], x.dtype)
    if choice is None:
        result = tiles.unpermute(outputs)[:, 0]
    elif target.backend == "gpu":
        result = target.pallas.combine(target, tiles, outputs, choice.weights)
    else:
        result = tiles.combine(outputs, choice.weights)
    return result, (x, weights, choice)


@dataclass(frozen=True)
class _InTiles:
    """The tokens are sorted once, and stay as [tiles, tokens, width]."""

    target: Target
    tiling: Tiling
    tiles: TokenTiles
    ids: Array
    dtype = jnp.bfloat16

    def arranged(self, rows: Array) -> Array:
        """Spare slots are zero throughout, so that they add nothing to the weights' gradients."""
        return self.tiles.permute_with_zeros(rows)

    def by_assignment(self, rows: Array) -> Array:
        return self.tiles.unpermute(rows)

    def summed_by_token(self, rows: Array) -> Array:
        return self.target.pallas.combine(self.target, self.tiles, rows, jnp.ones(self.ids.shape, jnp.float32))

    def forward(self, x: Array, *weights: AnyWeight) -> list[Array]:
        return self.target.pallas.multiply_tiles(self.target, self.tiling, x, self.tiles, weights, self.dtype)

    def transposed(self, terms: list[tuple[Array, Weight]], dtype: Any) -> Array:
        return self.target.pallas.sum_transposed(self.target, terms, self.tiles, dtype)

    def outer(self, x: Array, dy: Array, expert_count: int) -> Array:
        operands = x.astype(self.dtype), dy.astype(self.dtype), self.tiles.counts(expert_count)
        return self.target.pallas.sum_outer_products(self.target, *operands)

    def gated(self, gates: Array, ups: Array, shares: Array) -> tuple[Array, Any]:
        return jax.vjp(lambda gates, ups, shares: shares * XLA.swiglu(gates, ups), gates, ups, shares)


@numpy_rules()
@kernel_settings()
def _backward(target: Target, operands: Any, dy: Array) -> Any:
    x, weights, (ids, _) = operands
    tiling = for_backward(target, plan_tiles(target, len(x), ids, list(map(base_of, weights)))[1])
    tiles = tile_by_expert(ids, weights[0].shape[0], tiling.tokens)
    return backward(_InTiles(target, tiling, tiles, ids), operands, dy)


run = jax.custom_vjp(lambda target, x, weights, choice: _forward(target, x, weights, choice)[0], nondiff_argnums=(0,))
run.defvjp(_forward, _backward)
