"""Tokens into their experts' tiles, and back. XLA's gathers for these would take as long as a product does."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import LINE, launch, load_line
from moejax.kernels.tiles import TokenTiles

_MOST_COLUMNS = 16 * LINE  # of a token, for one block


def _piece_width(columns: int) -> int:
    return next(width for width in range(_MOST_COLUMNS, 0, -LINE) if columns % width == 0)


def _is_for_xla(tiles: TokenTiles, columns: int) -> bool:
    """Unsorted tiles need no gather, and XLA fuses what they do need with its neighbours."""
    return tiles.order != "experts" or columns % LINE != 0


def _slots(tiles: TokenTiles) -> Array:
    """Each assignment's slot, or -1 if it is skipped."""
    return jnp.where(tiles.skipped, -1, tiles.slots)


def permute(
    target: Target, tiles: TokenTiles, x: Float[Array, "tokens columns"]
) -> Float[Array, "#tiles size columns"]:
    """Each token is read once, and written to each of its slots. Spare slots hold garbage."""
    (tokens, k), columns = tiles.slots.shape, x.shape[1]
    if _is_for_xla(tiles, columns):
        return tiles.permute(x)
    width = _piece_width(columns)

    def kernel(place: list[Array], x_ref: Any, slots_ref: Any, result: Any) -> None:
        token, own = place[0], pl.ds(place[1] * width, width)
        row = load_line(x_ref.at[token, own]).astype(jnp.bfloat16)

        def write(slot: Array) -> None:
            result[slot, own] = row

        for slot in [slots_ref[token, turn] for turn in range(k)]:
            pl.when(slot >= 0)(partial(write, slot))

    result = jax.ShapeDtypeStruct((tiles.assignments.size, columns), jnp.bfloat16)
    rows = launch(target, "permute", kernel, (tokens, columns // width), result)(x, _slots(tiles))
    return rows.reshape(*tiles.assignments.shape, columns)


def combine(
    target: Target, tiles: TokenTiles, outputs: Float[Array, "tiles size columns"], shares: Float32[Array, "tokens k"]
) -> Float32[Array, "tokens columns"]:
    (tokens, k), columns = tiles.slots.shape, outputs.shape[2]
    if _is_for_xla(tiles, columns):
        return tiles.combine(outputs, shares)
    width = _piece_width(columns)

    def kernel(place: list[Array], rows_ref: Any, slots_ref: Any, shares_ref: Any, result: Any) -> None:
        token, own = place[0], pl.ds(place[1] * width, width)

        def weighted(turn: int) -> Array:
            slot = slots_ref[token, turn]
            row = load_line(rows_ref.at[jnp.maximum(slot, 0), own]).astype(jnp.float32)
            return jnp.where(slot >= 0, row, 0.0) * shares_ref[token, turn]

        result[token, own] = reduce(jnp.add, map(weighted, range(k)))

    result = jax.ShapeDtypeStruct((tokens, columns), jnp.float32)
    operands = outputs.reshape(-1, columns), _slots(tiles), shares.astype(jnp.float32)
    return launch(target, "combine", kernel, (tokens, columns // width), result)(*operands)
