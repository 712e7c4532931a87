"""The two backward products on a TPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm
from jaxtyping import BFloat16, Float, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.chips import chip_of
from moejax.kernels.mosaic_tpu.column_order import reorder
from moejax.kernels.mosaic_tpu.launch import MOST_CORES, launch, live_first
from moejax.kernels.mosaic_tpu.matrix_unit import dot
from moejax.kernels.mosaic_tpu.operands import (
    ROWS,
    FloatOperand,
    PackedOperand,
    largest_divisor,
    over_spans,
    span_columns,
    stored_swapped,
)
from moejax.kernels.mosaic_tpu.product import fit_in_vmem, multiply_operands
from moejax.kernels.tiles import TokenTiles
from moejax.quant import PackedWeight, Weight
from moejax.quant.layouts import SPAN

_STREAMS = 2  # tiles of weight rows in a block
_OUTER_BLOCK = 512


def _multiply_packed(target: Target, dy: Array, tiles: TokenTiles, operand: PackedOperand) -> Array:
    """Sums over blocks of rows, and after the last one puts the columns back in order."""
    tile_count, tokens, rows = dy.shape
    streams, parts = largest_divisor(rows // ROWS, _STREAMS), largest_divisor(operand.spans, MOST_CORES)
    row_blocks, spans = rows // (streams * ROWS), operand.spans // parts
    visited, count = live_first(tiles.live)

    def kernel(_visited: Any, _experts: Any, dy_ref: Any, weight: PackedOperand, result: Any) -> None:
        def add_span(span: Any, _: None) -> None:
            total = result[:, span_columns(span)]
            for tile in range(streams):
                total += dot(dy_ref[:, tile * ROWS : (tile + 1) * ROWS], weight.unpack(tile, span), summed=(1, 1))
            result[:, span_columns(span)] = total

        @pl.when(pl.program_id(2) == 0)
        def _clear() -> None:
            result[...] = jnp.zeros_like(result)

        over_spans(spans, add_span, None)

        @pl.when(pl.program_id(2) == row_blocks - 1)
        def _finish() -> None:
            reorder(result, result, back=True)

    def of_dy(_part: Any, step: Any, block: Any, visited: Any, _experts: Any) -> tuple[Any, ...]:
        return visited[step], 0, block

    def of_weight(part: Any, step: Any, block: Any, _visited: Any, experts: Any) -> tuple[Any, ...]:
        return experts[step], block, part

    def of_result(part: Any, step: Any, _block: Any, visited: Any, _experts: Any) -> tuple[Any, ...]:
        return visited[step], 0, part

    return launch(
        target,
        "transposed_product",
        kernel,
        (visited, tiles.experts[visited]),
        jax.ShapeDtypeStruct((tile_count, tokens, operand.spans * SPAN), jnp.float32),
        grid=(parts, count, row_blocks),
        in_order=2,
        in_specs=[
            pl.BlockSpec((None, tokens, streams * ROWS), of_dy),
            operand.blocks(streams * ROWS, of_weight, spans),
        ],
        out_specs=pl.BlockSpec((None, tokens, spans * SPAN), of_result),
    )(dy, operand)


def multiply_transposed(
    target: Target, dy: Float[Array, "tiles tokens rows"], tiles: TokenTiles, weight: Weight
) -> Float32[Array, "tiles tokens columns"]:
    """Tiles that are not live hold garbage."""
    dy = dy.astype(jnp.bfloat16)
    if isinstance(weight, PackedWeight):
        operand = PackedOperand.of(chip_of(target), weight)
        return _multiply_packed(target, pad_to(dy, ROWS), tiles, operand)[..., : weight.shape[-1]]
    # Floats can be read either way round, so the forward kernel serves.
    transposed = FloatOperand.of(weight).transposed()
    streams = _STREAMS if fit_in_vmem(target, _STREAMS, dy, [transposed]) else 1
    return multiply_operands(target, streams, {FloatOperand.kind: dy}, tiles, [transposed], jnp.float32)


def sum_outer_products(
    target: Target,
    x: BFloat16[Array, "tiles tokens columns"],
    dy: BFloat16[Array, "tiles tokens rows"],
    tile_counts: Int32[Array, " experts"],
) -> Float32[Array, "experts rows columns"]:
    """JAX's megablox does just this. A short axis is one block, so nothing is padded."""
    (_, tokens, columns), rows = x.shape, dy.shape[2]
    if stored_swapped(rows, columns):
        return sum_outer_products(target, dy, x, tile_counts).swapaxes(1, 2)
    left, right = lax.collapse(dy, 0, 2).T, lax.collapse(x, 0, 2)
    tiling = tokens, min(_OUTER_BLOCK, rows), min(_OUTER_BLOCK, columns)
    return tgmm(left, right, tile_counts * tokens, tiling=tiling, interpret=target.interpret)
