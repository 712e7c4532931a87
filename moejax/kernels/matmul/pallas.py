import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.dispatch import Target
from moejax.kernels.tiles import plan_tiles
from moejax.quant import PackedWeight, Weight

FEWEST_TOKENS_TO_UNPACK = 512  # at which a product by tiles unpacks each weight 8 times
_MOST_UNPACKED = 1 << 26  # weights at once, which leaves out a vocabulary's


def decline(target: Target, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> str | None:
    return target.pallas.unsupported(weights)


def unpacks_whole(target: Target, tokens: int, weight: Weight) -> bool:
    """For many tokens, a GPU does better to unpack a dense weight once, for cuBLAS."""
    is_worth_it = target.backend == "gpu" and tokens >= FEWEST_TOKENS_TO_UNPACK
    return is_worth_it and isinstance(weight, PackedWeight) and math.prod(weight.shape) <= _MOST_UNPACKED


def is_for_xla(target: Target, tokens: int, weight: Weight) -> bool:
    """Dense floats have nothing to unpack or sort. One would also keep all the others off wgmma."""
    return not isinstance(weight, PackedWeight) or unpacks_whole(target, tokens, weight)


def by_xla(target: Target, x: Array, weight: Weight, subscripts: str) -> Array:
    if isinstance(weight, PackedWeight):
        x, weight = lax.optimization_barrier((x, weight))  # or XLA could unpack all layers before it starts the first
        x, weight = x.astype(jnp.bfloat16), target.pallas.unpack_matrix(target, weight)
    matrix = weight.astype(x.dtype)  # type: ignore[union-attr]
    return jnp.einsum(subscripts, x, matrix, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def _by_tiles(target: Target, x: Array, weights: Sequence[Weight], ids: Array | None) -> list[Array]:
    tiles, tiling = plan_tiles(target, len(x), ids, weights)
    results = target.pallas.multiply_tiles(target, tiling, tiles.permute(x), tiles, weights)
    return [tiles.unpermute(result)[:, 0] if ids is None else tiles.unpermute(result) for result in results]


def run(target: Target, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> list[Array]:
    if ids is not None:
        return _by_tiles(target, x, weights, ids)
    packed = [weight for weight in weights if not is_for_xla(target, len(x), weight)]
    products = iter(_by_tiles(target, x, packed, None) if packed else [])
    return [by_xla(target, x, w, "tc,rc->tr") if is_for_xla(target, len(x), w) else next(products) for w in weights]
