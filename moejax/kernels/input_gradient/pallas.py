import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.dispatch import Target
from moejax.kernels.tiles import plan_tiles
from moejax.quant import PackedWeight, Weight


def decline(target: Target, dy: Array, weight: Weight, ids: Array | None) -> str | None:
    return target.pallas.unsupported([weight])


def run(target: Target, dy: Array, weight: Weight, ids: Array | None) -> Array:
    if ids is None and not isinstance(weight, PackedWeight):
        return jnp.dot(dy, weight, precision=lax.Precision.HIGHEST)
    tiles, _ = plan_tiles(target, len(dy), ids, [weight])
    result = tiles.unpermute(target.pallas.multiply_transposed(target, tiles.permute(dy), tiles, weight))
    return result[:, 0] if ids is None else result
