from jax import Array

from moejax.kernels.dispatch import Target
from moejax.kernels.matmul.pallas import by_xla, is_for_xla
from moejax.kernels.tiles import for_backward, make_tiles, plan_tiles
from moejax.quant import Weight


def decline(target: Target, dy: Array, weight: Weight, ids: Array | None) -> str | None:
    return target.pallas.unsupported([weight])


def run(target: Target, dy: Array, weight: Weight, ids: Array | None) -> Array:
    if ids is None and is_for_xla(target, len(dy), weight):
        return by_xla(target, dy, weight, "tr,rc->tc")
    _, tiling = plan_tiles(target, len(dy), ids, [weight])
    tiles = make_tiles(len(dy), ids, weight.shape[0], for_backward(target, tiling).tokens)
    result = tiles.unpermute(target.pallas.multiply_transposed(target, tiles.permute(dy), tiles, weight))
    return result[:, 0] if ids is None else result
