from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.dispatch import Target
from moejax.kernels.tiles import plan_tiles
from moejax.quant import PackedWeight, Weight


def decline(target: Target, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> str | None:
    return target.pallas.unsupported(weights)


def _by_tiles(target: Target, x: Array, weights: Sequence[Weight], ids: Array | None) -> list[Array]:
    tiles, tiling = plan_tiles(target, len(x), ids, weights)
    results = target.pallas.multiply_tiles(target, tiling, tiles.permute(x), tiles, weights)
    return [tiles.unpermute(result)[:, 0] if ids is None else tiles.unpermute(result) for result in results]


def run(target: Target, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> list[Array]:
    if ids is not None:
        return _by_tiles(target, x, weights, ids)
    # Dense floats have nothing to unpack or sort, so they are XLA's job. One would also keep all the others off wgmma.
    packed = [weight for weight in weights if isinstance(weight, PackedWeight)]
    products = iter(_by_tiles(target, x, packed, None) if packed else [])
    dot = partial(jnp.dot, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)
    return [next(products) if isinstance(w, PackedWeight) else dot(x, w.astype(x.dtype).T) for w in weights]
