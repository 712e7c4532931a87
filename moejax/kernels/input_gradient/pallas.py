import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.dispatch import Target
from moejax.kernels.tiles import make_tiles, plan_tiles
from moejax.quant import PackedWeight, Weight

_FEWEST_TOKENS = {"gpu": 64, "tpu": 1}  # in a tile. On a GPU they are a tensor core's left operand


def decline(target: Target, dy: Array, weight: Weight, ids: Array | None) -> str | None:
    return target.pallas.unsupported([weight])


def run(target: Target, dy: Array, weight: Weight, ids: Array | None) -> Array:
    if ids is None and not isinstance(weight, PackedWeight):
        return jnp.dot(dy, weight, precision=lax.Precision.HIGHEST)
    _, tiling = plan_tiles(target, len(dy), ids, [weight])
    tiles = make_tiles(len(dy), ids, weight.shape[0], max(tiling.tokens, _FEWEST_TOKENS[target.backend]))
    result = tiles.unpermute(target.pallas.multiply_transposed(target, tiles.permute(dy), tiles, weight))
    return result[:, 0] if ids is None else result
