"""The two backward products on a GPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, Float, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import RIGHT, ROWS, STEP, launch, load, mma, store_transposed, zeros
from moejax.kernels.mosaic_gpu.unpack import Operand
from moejax.kernels.tiles import TokenTiles
from moejax.quant import Weight
from moejax.quant.layouts import SPAN

_MOST_TOKENS = 32  # whose sums for a whole span leave registers for unpacking
_BANK_PADDING = 8  # puts consecutive lines of shared memory in different banks
_STRIP = 128


def multiply_transposed(
    target: Target, dy: Float[Array, "tiles tokens rows"], tiles: TokenTiles, weight: Weight
) -> Float32[Array, "tiles tokens columns"]:
    """A block unpacks one span of each tile of rows in turn, and transposes it through shared memory."""
    dy, operand = pad_to(dy.astype(jnp.bfloat16), ROWS), Operand.of(weight)
    spans, tokens = -(-weight.shape[-1] // SPAN), min(dy.shape[1], _MOST_TOKENS)

    def kernel(place: list[Array], experts: Any, dy_ref: Any, weight_ref: Operand, *refs: Any) -> None:
        (tile, span, part), (result, staged, table) = place, refs
        expert, own = experts[tile], pl.ds(part * tokens, tokens)

        @pl.when(expert >= 0)
        def _() -> None:
            ready = weight_ref.with_table_in(table)

            def add_rows(row_tile: Any, totals: list[Array]) -> list[Array]:
                gradients = load(dy_ref.at[tile, own, pl.ds(row_tile * ROWS, ROWS)].transpose((1, 0)), RIGHT)
                steps, added = ready.read_span(target, expert, row_tile, span), []
                for total in totals:
                    square = jnp.concatenate([next(steps) for _ in range(ROWS // STEP)], axis=1)
                    store_transposed(staged.at[:, :ROWS], square)
                    added.append(mma(target, total, load(staged.at[:, :ROWS]), gradients))
                return added

            totals = lax.fori_loop(0, dy.shape[2] // ROWS, add_rows, [zeros(tokens)] * (SPAN // ROWS))
            for index, total in enumerate(totals):
                store_transposed(result.at[tile, own, pl.ds(span * SPAN + index * ROWS, ROWS)], total)

    return launch(
        target,
        "transposed_product",
        kernel,
        (len(dy), spans, dy.shape[1] // tokens),
        jax.ShapeDtypeStruct((*dy.shape[:2], spans * SPAN), jnp.float32),
        [plgpu.SMEM((ROWS, ROWS + _BANK_PADDING), jnp.bfloat16), operand.table_space()],
    )(tiles.owners, dy, operand)[..., : weight.shape[-1]]


def sum_outer_products(
    target: Target,
    x: BFloat16[Array, "tiles tokens columns"],
    dy: BFloat16[Array, "tiles tokens rows"],
    tile_counts: Int32[Array, " experts"],
) -> Float32[Array, "experts rows columns"]:
    """A block walks over one expert's tiles. Tokens are made the last axis, which is the one that mma sums over."""
    rows, columns = dy.shape[2], x.shape[2]
    strip = min(_STRIP, columns + -columns % 8)
    x, dy = pad_to(x, strip).swapaxes(1, 2), pad_to(dy, ROWS).swapaxes(1, 2)

    def kernel(place: list[Array], edges: Any, x_ref: Any, dy_ref: Any, result: Any) -> None:
        expert, own_rows, own_columns = place[0], pl.ds(place[1] * ROWS, ROWS), pl.ds(place[2] * strip, strip)

        def add_tile(tile: Any, total: Array) -> Array:
            inputs = load(x_ref.at[tile, own_columns].transpose((1, 0)), RIGHT)
            return mma(target, total, load(dy_ref.at[tile, own_rows]), inputs)

        result[expert, own_rows, own_columns] = lax.fori_loop(edges[expert], edges[expert + 1], add_tile, zeros(strip))

    return launch(
        target,
        "outer_products",
        kernel,
        (len(tile_counts), dy.shape[1] // ROWS, x.shape[1] // strip),
        jax.ShapeDtypeStruct((len(tile_counts), dy.shape[1], x.shape[1]), jnp.float32),
    )(jnp.cumulative_sum(tile_counts, include_initial=True), x, dy)[:, :rows, :columns]
