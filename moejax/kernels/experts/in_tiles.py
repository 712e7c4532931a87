"""The gradient of a layer of experts on a GPU. The tokens are sorted once, and stay in their tiles, in bfloat16.

Nothing is kept from the forward pass: the gate and up products are worked out again. The down product is not, since the
gradient of a routing weight, `dy . down(hidden)`, is also `down_transposed(dy) . hidden`.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.kernels.dispatch import Target, kernel_settings
from moejax.kernels.formulas import swiglu
from moejax.kernels.router import ExpertChoice
from moejax.kernels.tiles import Tiling, TokenTiles, for_backward, plan_tiles, tile_by_expert
from moejax.quant import AdaptedWeight, AnyWeight, PackedWeight, Weight
from moejax.quant.adapted import base_of


@dataclass(frozen=True)
class _Products:
    """Their operands and results are [tiles, tokens, width]."""

    target: Target
    tiling: Tiling
    tiles: TokenTiles

    def forward(self, x: Array, *weights: AnyWeight) -> list[Array]:
        return self.target.pallas.multiply_tiles(self.target, self.tiling, x, self.tiles, weights, jnp.bfloat16)

    def _transposed(self, terms: list[tuple[Array, Weight]], dtype: Any = jnp.bfloat16) -> Array:
        return self.target.pallas.sum_transposed(self.target, terms, self.tiles, dtype)

    def _outer(self, x: Array, dy: Array, like: Any) -> Array:
        operands = x.astype(jnp.bfloat16), dy.astype(jnp.bfloat16), self.tiles.counts(len(like))
        return self.target.pallas.sum_outer_products(self.target, *operands).astype(like.dtype)

    def backward(
        self, x: Array, dys: list[Array], weights: tuple[AnyWeight, ...], dtype: Any
    ) -> tuple[Array, list[Any]]:
        """For some weights that all took `x`: its gradient, and theirs."""
        terms, d_weights = [], []
        adapted = [weight for weight in weights if isinstance(weight, AdaptedWeight)]
        inners = iter(self.forward(x, *(weight.update.a for weight in adapted)) if adapted else [])
        for dy, weight in zip(dys, weights, strict=True):
            terms.append((dy, base := base_of(weight)))
            d_weight: Any = None if isinstance(base, PackedWeight) else self._outer(x, dy, base)
            if isinstance(weight, AdaptedWeight):
                a, b, scale = weight.update.a, weight.update.b, weight.update.scale
                d_inner = scale * self._transposed([(dy, b)], jnp.float32)
                terms.append((d_inner, a))
                d_a, d_b = self._outer(x, d_inner, a), scale * self._outer(next(inners), dy, b)
                d_weight = AdaptedWeight(d_weight, replace(weight.update, a=d_a, b=d_b))
            d_weights.append(d_weight)
        return self._transposed(terms, dtype), d_weights


@numpy_rules()
@kernel_settings()
def backward(target: Target, operands: Any, dy: Array) -> tuple[Array, tuple[Any, ...], ExpertChoice]:
    x, weights, (ids, shares) = operands
    tiling = for_backward(target, plan_tiles(target, len(x), ids, list(map(base_of, weights)))[1])
    tiles = tile_by_expert(ids, weights[0].shape[0], tiling.tokens)
    products = _Products(target, tiling, tiles)
    # Spare slots are zero throughout, so that they add nothing to the weights' gradients.
    inputs, d_outputs = (tiles.permute_with_zeros(array.astype(jnp.bfloat16)) for array in (x, dy))
    tiled_shares = tiles.permute_with_zeros(shares[..., None])

    gates, ups = (each.astype(jnp.float32) for each in products.forward(inputs, *weights[:2]))
    hidden, through_gate = jax.vjp(swiglu, gates, ups)
    d_weighted, d_down = products.backward(hidden * tiled_shares, [d_outputs], weights[2:], jnp.bfloat16)
    d_shares = tiles.unpermute((d_weighted * hidden).sum(axis=-1, keepdims=True))[..., 0]
    d_inputs, d_gate_and_up = products.backward(
        inputs, list(through_gate(d_weighted * tiled_shares)), weights[:2], x.dtype
    )
    d_x = tiles.combine(d_inputs, jnp.ones_like(shares)).astype(x.dtype)
    return d_x, (*d_gate_and_up, *d_down), ExpertChoice(None, d_shares.astype(shares.dtype))  # type: ignore[arg-type]
