import jax.numpy as jnp
from jax import Array

from moejax.kernels.dispatch import Target
from moejax.kernels.tiles import expert_tiling, tile_by_expert

_FEWEST_TOKENS = 16  # tokens are summed over here, and the matrix units sum over 16 at least


def decline(*_: object) -> None:
    return None


def run(target: Target, x: Array, dy: Array, ids: Array, expert_count: int) -> Array:
    size = max(_FEWEST_TOKENS, expert_tiling(target, ids.size, expert_count).tokens)
    tiles = tile_by_expert(ids, expert_count, size)
    tile_counts = jnp.zeros(expert_count, jnp.int32).at[tiles.experts].add(tiles.live)
    x, dy = (tiles.permute_with_zeros(array.astype(jnp.bfloat16)) for array in (x, dy))
    return target.pallas.sum_outer_products(target, x, dy, tile_counts)
