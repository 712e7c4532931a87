from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moejax.kernels.dispatch import Target
from moejax.kernels.experts.in_tiles import backward
from moejax.kernels.router import ExpertChoice
from moejax.kernels.tiles import plan_tiles
from moejax.quant import AnyWeight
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
    (hidden,) = multiply(tiles.permute(x), tiles, weights[:2], jnp.bfloat16, gated=True)
    (outputs,) = multiply(hidden, tiles, weights[2:], x.dtype)
    result = tiles.unpermute(outputs)[:, 0] if choice is None else tiles.combine(outputs, choice.weights)
    return result, (x, weights, choice)


run = jax.custom_vjp(lambda target, x, weights, choice: _forward(target, x, weights, choice)[0], nondiff_argnums=(0,))
run.defvjp(_forward, backward)
