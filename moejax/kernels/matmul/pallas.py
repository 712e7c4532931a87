import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.dispatch import Target
from moejax.kernels.tile_sizes import plan_tiles
from moejax.quant import PackedWeight, Weight


def decline(target: Target, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> str | None:
    return target.pallas.unsupported(weights)


def run(target: Target, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> list[Array]:
    floats = [weight.astype(x.dtype) for weight in weights if not isinstance(weight, PackedWeight)]
    if ids is None and len(floats) == len(weights):  # nothing to unpack or sort: XLA's job
        return [jnp.dot(x, w.T, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32) for w in floats]
    tiles, tiling = plan_tiles(target, len(x), ids, weights)
    results = target.pallas.multiply_tiles(target, tiling, tiles.permute(x), tiles, weights)
    return [tiles.unpermute(result)[:, 0] if ids is None else tiles.unpermute(result) for result in results]
