import jax.numpy as jnp
from jax import Array

from moejax.kernels.dispatch import Target
from moejax.kernels.tiles import expert_tiling, for_backward, tile_by_expert


def decline(*_: object) -> None:
    return None


def run(target: Target, x: Array, dy: Array, ids: Array, expert_count: int) -> Array:
    tiling = for_backward(target, expert_tiling(target, ids.size, expert_count))
    tiles = tile_by_expert(ids, expert_count, tiling.tokens)
    x, dy = (tiles.permute_with_zeros(array.astype(jnp.bfloat16)) for array in (x, dy))
    return target.pallas.sum_outer_products(target, x, dy, tiles.counts(expert_count))
