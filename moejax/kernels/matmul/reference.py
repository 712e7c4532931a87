"""Plain XLA, for any device: decodes one expert, or one band of rows, at a time, and multiplies in float32.

Loops have fixed lengths and skip their empty turns, so every kind of derivative works.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.kernels.tiles import TokenTiles, make_tiles
from moejax.quant import AdaptedWeight, AnyWeight, PackedWeight, Weight, dequantize
from moejax.quant.adapted import base_of

_BAND_WEIGHTS = 1 << 22
# XLA decodes whatever lies outside a loop before it starts on the first layer, so only small matrices may.
_MOST_WEIGHTS_UNLOOPED = 1 << 17


def times(x: Float[Array, "tokens columns"], weight: Weight, expert: Array | None = None) -> Float32[Array, "tokens _"]:
    matrix = dequantize(weight if expert is None else jax.tree.map(lambda plane: plane[expert], weight))
    return jnp.einsum("tc,rc->tr", x.astype(jnp.float32), matrix, precision=lax.Precision.HIGHEST)


def small_tiles(ids: Int32[Array, "tokens k"], expert_count: int) -> TokenTiles:
    """Tiles no longer than an expert's mean load, so spare slots less than double the work, whatever the routing."""
    return make_tiles(len(ids), ids, expert_count, max(1, ids.size // expert_count))


def with_updates(
    multiply: Callable[..., list[Array]], x: Array, weights: Sequence[AnyWeight], ids: Array | None
) -> list[Array]:
    """What `multiply` would give if it took adapters: each is two narrow products more."""
    results = multiply(x, tuple(map(base_of, weights)), ids)
    if updates := {index: weight.update for index, weight in enumerate(weights) if isinstance(weight, AdaptedWeight)}:
        narrow = multiply(x, tuple(update.a for update in updates.values()), ids)
        for (index, update), inner in zip(updates.items(), narrow, strict=True):
            results[index] += multiply((update.scale * inner).astype(x.dtype), (update.b,), ids)[0]
    return results


def _dense(x: Array, weight: Weight) -> Array:
    rows, columns = weight.shape
    unit = weight.layout.tile_rows if isinstance(weight, PackedWeight) and weight.layout else 1
    units = -(-rows // unit)
    if rows * columns <= _MOST_WEIGHTS_UNLOOPED:
        return times(x, weight)
    bands = min(units, max(2, -(-rows * columns // _BAND_WEIGHTS)))
    band = -(-units // bands)

    @jax.checkpoint  # or a gradient would keep every decoded band
    def multiply_band(index: Array, result: Array) -> Array:
        start = jnp.minimum(index * band, units - band)  # the last band overlaps the one before
        part = jax.tree.map(lambda plane: lax.dynamic_slice_in_dim(plane, start, band), weight)
        if isinstance(part, PackedWeight):
            part = replace(part, rows=band * unit)
        return lax.dynamic_update_slice_in_dim(result, times(x, part), start * unit, axis=1)

    return lax.fori_loop(0, -(-units // band), multiply_band, jnp.zeros((len(x), units * unit), jnp.float32))[:, :rows]


def _by_tile(x_tiles: Array, tiles: TokenTiles, weight: Weight) -> Array:
    @jax.checkpoint  # or a gradient would keep every decoded expert
    def one_tile(tile: tuple[Array, Array, Array]) -> Array:
        live, x, expert = tile
        return lax.cond(live, lambda: times(x, weight, expert), lambda: jnp.zeros((len(x), weight.shape[1]), "f"))

    return lax.map(one_tile, (tiles.live, x_tiles, tiles.experts))


def run(x: Array, weights: tuple[Weight, ...], ids: Array | None) -> list[Array]:
    if ids is None:
        return [_dense(x, weight) for weight in weights]
    tiles = small_tiles(ids, weights[0].shape[0])
    x_tiles = tiles.permute_with_zeros(x)
    return [tiles.unpermute(_by_tile(x_tiles, tiles, weight)) for weight in weights]
