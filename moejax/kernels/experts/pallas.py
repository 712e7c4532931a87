import jax.numpy as jnp
from jax import Array

from moejax.kernels.dispatch import Target
from moejax.kernels.router import ExpertChoice
from moejax.kernels.tiles import plan_tiles
from moejax.quant import Weight


def decline(target: Target, x: Array, weights: tuple[Weight, ...], choice: ExpertChoice | None) -> str | None:
    return target.pallas.unsupported(weights)


def run(target: Target, x: Array, weights: tuple[Weight, ...], choice: ExpertChoice | None) -> Array:
    """The tokens are sorted once, and stay in their tiles from the gate to the last product."""
    tiles, tiling = plan_tiles(target, len(x), None if choice is None else choice.ids, weights)
    multiply = target.pallas.multiply_tiles
    (hidden,) = multiply(target, tiling, tiles.permute(x), tiles, weights[:2], jnp.bfloat16, gated=True)
    (outputs,) = multiply(target, tiling, hidden, tiles, weights[2:], x.dtype)
    return tiles.unpermute(outputs)[:, 0] if choice is None else tiles.combine(outputs, choice.weights)
