"""Decodes one expert, or one band of rows, at a time, and multiplies in float32."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.tiles import TokenTiles, tile_by_expert, tile_each
from moejax.quant import PackedWeight, Weight, dequantize

_BAND_WEIGHTS = 1 << 22


def _times(x: Array, weight: Weight) -> Array:
    return jnp.einsum("tc,rc->tr", x.astype(jnp.float32), dequantize(weight), precision=lax.Precision.HIGHEST)


def _dense(x: Array, weight: Weight) -> Array:
    rows, columns = weight.shape
    unit = weight.layout.tile_rows if isinstance(weight, PackedWeight) and weight.layout else 1
    units, band = -(-rows // unit), max(1, _BAND_WEIGHTS // (columns * unit))
    if units <= band:
        return _times(x, weight)

    @jax.checkpoint  # or a gradient would keep every decoded band
    def multiply_band(index: Array, result: Array) -> Array:
        start = jnp.minimum(index * band, units - band)  # the last band overlaps the one before
        part = jax.tree.map(lambda plane: lax.dynamic_slice_in_dim(plane, start, band), weight)
        if isinstance(part, PackedWeight):
            part = replace(part, rows=band * unit)
        return lax.dynamic_update_slice_in_dim(result, _times(x, part), start * unit, axis=1)

    return lax.fori_loop(0, -(-units // band), multiply_band, jnp.zeros((len(x), units * unit), jnp.float32))[:, :rows]


def _by_tile(x_tiles: Array, tiles: TokenTiles, weight: Weight) -> Array:
    def multiply(x: Array, expert: Array) -> Array:
        return _times(x, jax.tree.map(lambda plane: plane[expert], weight))

    def skip(x: Array, expert: Array) -> Array:
        return jnp.zeros((len(x), weight.shape[1]), jnp.float32)

    @jax.checkpoint  # or a gradient would keep every decoded expert
    def one_tile(tile: tuple[Array, Array, Array]) -> Array:
        return lax.cond(tile[0], multiply, skip, *tile[1:])

    return lax.map(one_tile, (tiles.live, x_tiles, tiles.experts))


def run(x: Array, weights: tuple[Weight, ...], ids: Array | None) -> list[Array]:
    if ids is None:
        return [_dense(x, weight) for weight in weights]
    expert_count = weights[0].shape[0]
    size = -(-2 * ids.size // expert_count)
    tiles = tile_each(ids, 1) if len(ids) == 1 else tile_by_expert(ids, expert_count, size)
    x_tiles = tiles.permute(x)
    return [tiles.unpermute(_by_tile(x_tiles, tiles, weight)) for weight in weights]
