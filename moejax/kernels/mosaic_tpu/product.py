"""The forward product on a TPU, and the two backward ones."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm
from jax.typing import DTypeLike
from jaxtyping import BFloat16, Float, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.launch import launch
from moejax.kernels.mosaic_tpu.unpack import ROWS, Operand, over_spans, span_columns
from moejax.kernels.tiles import Tiling, TokenTiles
from moejax.quant import TPU_TILES, Weight
from moejax.quant.layouts import SPAN
from moejax.quant.packed import wrong_layout


def unsupported(weights: Sequence[Weight]) -> str | None:
    if any(plane.dtype == jnp.float16 for plane in jax.tree.leaves(weights)):
        return "it cannot load float16 weights"
    return wrong_layout(weights, TPU_TILES)


def _multiply(
    target: Target, tiling: Tiling, x: Array, tiles: TokenTiles, weights: Sequence[Weight], dtype: DTypeLike
) -> Array:
    """By one weight, or by a gate and an up."""
    operands, (tokens, columns) = [Operand.of(weight) for weight in weights], x.shape[1:]
    tile_count, row_tiles = len(tiles.owners), operands[0].row_tiles
    ordered = {bool(operand.format): operand.reorder(x) for operand in operands}  # packed weights want their own order
    streams = math.gcd(tiling.streams, row_tiles)

    def kernel(_: Any, __: Any, live: Any, x_refs: dict[bool, Any], weight_refs: list[Operand], result: Any) -> None:
        def add_span(span: Any, totals: list[Array]) -> list[Array]:
            inputs = {packed: ref[:, span_columns(span)] for packed, ref in x_refs.items()}
            products = (w.multiply(inputs[bool(w.format)], tile, span) for tile in range(streams) for w in weight_refs)
            return [total + product for total, product in zip(totals, products, strict=True)]

        @pl.when(live[pl.program_id(1)] != 0)
        def _compute() -> None:
            zeros = [jnp.zeros((tokens, ROWS), jnp.float32)] * (streams * len(weights))
            totals = over_spans(columns // SPAN, add_span, zeros)
            if len(weights) == 2:
                totals = [jax.nn.silu(gate) * up for gate, up in zip(totals[::2], totals[1::2], strict=True)]
            result[...] = jnp.concatenate(totals, axis=1).astype(dtype)

    # Tiles are the inner axis, so an expert's block is fetched once. A dead tile stays on a live neighbour's blocks.
    nearest = lax.cummax(jnp.where(tiles.live, jnp.arange(tile_count), tiles.live.argmax()))
    by_tile = pl.BlockSpec((None, tokens, columns), lambda _, tile, nearest, *__: (nearest[tile] * (len(x) > 1), 0, 0))
    return launch(
        target,
        "product",
        kernel,
        (nearest, tiles.experts[nearest], tiles.live.astype(jnp.int32)),
        jax.ShapeDtypeStruct((tile_count, tokens, row_tiles * ROWS), dtype),
        grid=(row_tiles // streams, tile_count),
        in_specs=[
            dict.fromkeys(ordered, by_tile),
            [w.blocks(streams, lambda block, tile, _, experts, __: (experts[tile], block)) for w in operands],
        ],
        out_specs=pl.BlockSpec(
            (None, tokens, streams * ROWS), lambda block, tile, nearest, *_: (nearest[tile], 0, block)
        ),
    )(ordered, operands)[..., : weights[0].shape[-2]]


def multiply_tiles(
    target: Target,
    tiling: Tiling,
    x: Float[Array, "#tiles tokens columns"],
    tiles: TokenTiles,
    weights: Sequence[Weight],
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
) -> list[Float[Array, "tiles tokens rows"]]:
    """One result for each weight or, if `gated`, silu(first) * second. Tiles that are not live hold garbage."""
    x = pad_to(x.astype(jnp.bfloat16), SPAN)
    groups = [weights] if gated else [[weight] for weight in weights]
    return [_multiply(target, tiling, x, tiles, group, dtype) for group in groups]


# The two backward products on a TPU.

_OUTER_BLOCK = 512


def multiply_transposed(
    target: Target, dy: Float[Array, "tiles tokens rows"], tiles: TokenTiles, weight: Weight
) -> Float32[Array, "tiles tokens columns"]:
    dy, operand = pad_to(dy.astype(jnp.bfloat16), ROWS), Operand.of(weight)
    (tile_count, tokens, rows), spans = dy.shape, -(-weight.shape[-1] // SPAN)

    def kernel(_: Any, live: Any, dy_ref: Any, weight_ref: Operand, result: Any) -> None:
        def add_span(span: Any, _: None) -> None:
            result[:, span_columns(span)] += weight_ref.multiply(dy_ref[...], 0, span, transposed=True)

        @pl.when(pl.program_id(1) == 0)
        def _clear() -> None:
            result[...] = jnp.zeros_like(result)

        pl.when(live[pl.program_id(0)] != 0)(lambda: over_spans(spans, add_span, None))

    result = launch(
        target,
        "transposed_product",
        kernel,
        (tiles.experts, tiles.live.astype(jnp.int32)),
        jax.ShapeDtypeStruct((tile_count, tokens, spans * SPAN), jnp.float32),
        grid=(tile_count, rows // ROWS),
        in_specs=[
            pl.BlockSpec((None, tokens, ROWS), lambda tile, block, _, live: (tile, 0, block * live[tile])),
            operand.blocks(1, lambda tile, block, experts, live: (experts[tile], block * live[tile])),
        ],
        out_specs=pl.BlockSpec((None, tokens, spans * SPAN), lambda tile, *_: (tile, 0, 0)),
    )(dy, operand)
    return operand.reorder(result, back=True)[..., : weight.shape[-1]]


def sum_outer_products(
    target: Target,
    x: BFloat16[Array, "tiles tokens columns"],
    dy: BFloat16[Array, "tiles tokens rows"],
    tile_counts: Int32[Array, " experts"],
) -> Float32[Array, "experts rows columns"]:
    """JAX's megablox does just this."""
    left, right = (pad_to(lax.collapse(array, 0, 2), ROWS) for array in (dy, x))
    tiling = (x.shape[1], min(_OUTER_BLOCK, left.shape[1]), min(_OUTER_BLOCK, right.shape[1]))
    result = tgmm(left.T, right, tile_counts * x.shape[1], tiling=tiling, interpret=target.interpret)
    return result[:, : dy.shape[2], : x.shape[2]]
